"""Cover the places where torch takes a hosted tensor and does not ask its `__torch_function__`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable

from mpsshim.dtypes.hosted import hosting
from mpsshim.dtypes.hosted.hooks import set_data
from mpsshim.dtypes.hosted.tensor import Hosted, alias, host, is_hosted
from mpsshim.dtypes.request import DOUBLES
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import operands, subclasses
from mpsshim.pytorch.subclasses import DATA


class _Data(property):
    """Stands in for `Tensor.data`. Subclasses' handlers expect a descriptor that has a name."""

    __name__ = "data"


def install(edits: Edits) -> None:
    edits.set(Tensor, "data", _Data(DATA.__get__, _set_data, DATA.__delete__))
    for owner, name, wrapper in (
        (nn.Parameter, "__new__", _new_parameter),
        (*subclasses.MAKE_SUBCLASS, _make_subclass),
    ):
        edits.set(owner, name, getattr(owner, name))  # the function, out of its `staticmethod`
        edits.wrap(owner, name, wrapper)
    # Not `Tensor.__new__` too: the compiler knows that function by its identity.
    edits.set(Variable, "__new__", staticmethod(_new_variable))
    for owner in (torch, torch.utils.dlpack):
        edits.wrap(owner, "from_dlpack", _from_dlpack)
    edits.wrap(torch.nested, "nested_tensor", _nested_tensor)
    edits.wrap(Tensor, "set_", _set)
    edits.wrap(Tensor, "as_subclass", _as_subclass)
    edits.when(facts.HOSTED, lambda edits: edits.set(Tensor, "__init__", _init))
    edits.wrap(nn.RNNBase, "check_input", _check_input)


def _set_data(t: Tensor, value: Tensor) -> None:
    """Host a tensor that is given hosted data, which is how `Module.to` converts a parameter."""
    (set_data if isinstance(value, Hosted) else DATA.__set__)(t, value)


def _new_parameter(new: Function, /, cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Make a true `Parameter` of hosted data; for other subclasses torch only sets a flag."""
    data = args[0] if args else kwargs.get("data")
    if not (isinstance(data, Hosted) and data.plain_class in (Tensor, nn.Parameter)):
        return new(cls, *args, **kwargs)
    kwargs.pop("data", None)
    return host(new(cls, alias(data).detach(), *args[1:], **kwargs))


def _make_subclass(make: Function, /, cls: Any, data: Tensor, *args: Any, **kwargs: Any) -> Any:
    made = make(cls, data, *args, **kwargs)
    return host(made) if isinstance(data, Hosted) else made


def _as_subclass(as_subclass: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """As in `Tensor.as_subclass(t, cls)`, which passes the hosted class's own method by."""
    made = as_subclass(t, *args, **kwargs)
    return host(made) if isinstance(t, Hosted) else made


def _init(t: Tensor, /, *args: Any, **kwargs: Any) -> None:
    """Host `Tensor(x)` or `Subclass(x)`, which C++ has made as an alias of a hosted `x`."""
    if args and is_hosted(args[0]):
        with subclasses.without_subclasses():
            if operands.share_memory(t, args[0]):
                host(t)


def _new_variable(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    made: Any = super(Variable, cls).__new__(cls, *args, **kwargs)
    return host(made) if is_hosted(args[0] if args else kwargs.get("data")) else made


def _from_dlpack(from_dlpack: Function, /, *args: Any, **kwargs: Any) -> Any:
    made = from_dlpack(*args, **kwargs)
    return host(made) if args and is_hosted(args[0]) and kwargs.get("device") is None else made


def _nested_tensor(make: Function, /, *args: Any, **kwargs: Any) -> Any:
    has_values = any(is_hosted(t) and t.dtype in DOUBLES for t in operands.tensors((args, kwargs)))
    if not has_values or torch.device(kwargs.get("device") or "mps").type != "mps":
        return make(*args, **kwargs)
    return hosting.call_on_cpu(make, args, {**kwargs, "device": operands.CPU})


def _set(set_: Function, target: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Move the target of `set_` to where the source's memory is."""
    source = next(operands.tensors((args, kwargs)), target)
    is_in_other_place = is_hosted(source) != is_hosted(target) and source.is_mps and target.is_mps
    if is_in_other_place and source.dtype is target.dtype:
        set_data(target, source)
    return set_(target, *args, **kwargs)


def _check_input(check: Function, rnn: nn.RNNBase, data: Tensor, /, *args: Any) -> Any:
    """Let float64 beside float32 reach the op, which narrows it as `linear` does."""
    weight: Any = getattr(rnn, "weight_ih_l0", data)
    is_mixed = {data.dtype, weight.dtype} == {torch.float64, torch.float32}
    if is_mixed and data.is_mps and weight.is_mps:
        data = torch.empty(data.shape, dtype=weight.dtype, device="meta")
    return check(rnn, data, *args)
