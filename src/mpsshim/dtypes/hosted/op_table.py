"""The functions that a hosted tensor does not simply run where `placement.py` says.

Each handler is called as `handler(function, *args, **kwargs)`, with subclass handling off.
"""

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes.hosted import autograd, hooks, layouts, lineage, placement, transfers
from mpsshim.dtypes.hosted.tensor import Hosted, alias, host, plain_leaf
from mpsshim.dtypes.request import DOUBLES
from mpsshim.patching import proxies
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import arguments, functorch, internals, mapping, operands, subclasses
from mpsshim.pytorch.internals import plain_to
from mpsshim.pytorch.operands import CPU, MPS
from mpsshim.recording.float64_work import count_op

HANDLERS: dict[Function, Function] = {}
_OWNERS = (Tensor, torch, torch.autograd, torch.ops.aten, internals.NATIVE_FUNCTIONS)


def implements(*functions: Function | str) -> Callable[[Function], Function]:
    """Register a handler. A name, or `attribute.__get__`, stands for each such function of torch's."""

    def register(handler: Function) -> Function:
        for function in functions:
            for found in _named(function) if isinstance(function, str) else [function]:
                HANDLERS[found] = handler
        return handler

    return register


def handler_of(function: Function) -> Function | None:
    if subclasses.torch_name(function).startswith("_foreach_"):
        return _by_rows
    return HANDLERS.get(subclasses.innermost(function))


def _named(name: str) -> Iterator[Function]:
    for owner in _OWNERS:
        with contextlib.suppress(AttributeError):
            if callable(found := operator.attrgetter(name)(owner)):
                yield subclasses.innermost(found)


# Conversions


def convert(
    t: Tensor, device: torch.device, dtype: torch.dtype, copy: bool = False, **options: Any
) -> Tensor:
    """`t.to(device, dtype)`, where `t` is hosted or the result is to be."""
    was_hosted = isinstance(t, Hosted)
    if device.type == "cpu" and was_hosted and t.layout is not torch.strided:
        return layouts.copy_on_cpu(t, dtype)
    if device.type != "mps":
        return lineage.marked(plain_to(t, device, dtype, copy=True, **options), is_hosted=False)
    if not was_hosted and dtype not in DOUBLES:  # it is to be like a hosted mask or index
        return t.to(MPS, dtype, copy=copy, **options)
    result = plain_to(transfers.on_cpu(t), CPU, dtype, copy=copy or not was_hosted, **options)
    if not was_hosted:
        lineage.marked(result, is_hosted=True)
    return placement.host_or_upload(result)


@implements("to")
def _to(to: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    asked = arguments.parse_to(args, kwargs)
    if asked is None:
        return proxies.original(to)(t, *args, **kwargs)
    like = next(operands.tensors((args, kwargs)), None)
    device = _device_of(like) if like is not None else asked.device or MPS
    return convert(t, device, asked.dtype or t.dtype, asked.copy, **asked.options)


@implements("type_as")
def _type_as(type_as: Function, t: Tensor, /, other: Tensor) -> Tensor:
    return convert(t, _device_of(other), other.dtype)


@implements("cpu")
def _cpu(cpu: Function, t: Tensor, /, **options: Any) -> Tensor:
    return convert(t, CPU, t.dtype, **options)


@implements("type")
def _type(type_: Function, t: Tensor, /, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        return proxies.original(type_)(t).replace("torch.", "torch.mps.", 1)
    device, parsed = arguments.parse_type(dtype)
    if parsed is None:
        return proxies.original(type_)(t, dtype, *args, **kwargs)
    return convert(t, torch.device(device or "mps"), parsed)


@implements(subclasses.innermost(getattr(*internals.PARSE_TO)))
def _parse_to(parse: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Give `module.to(tensor)` the device that the tensor reports, not the one that C++ reads."""
    return (MPS, *proxies.original(parse)(*args, **kwargs)[1:])


@implements("copy_")
def _copy(copy_: Function, target: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    source = next(operands.tensors((args, kwargs)), None)
    if source is None or source.is_mps == target.is_mps:
        return proxies.original(copy_)(target, *args, **kwargs)
    return proxies.original(copy_)(target, _beside(target, source))


@implements("module_load")
def _module_load(load: Function, target: Tensor, /, other: Tensor, assign: bool = False) -> Tensor:
    loaded = other if assign else _copy(Tensor.copy_, target, other)
    return host(loaded.detach()) if isinstance(loaded, Hosted) else loaded.detach()


@implements("__setitem__")
def _setitem(setitem: Function, target: Tensor, index: Any, value: Any, /) -> Any:
    if target.is_mps and isinstance(value, Hosted):
        value = _beside(target, value)
    return placement.run(setitem, (target, index, value), {})


@implements("numpy")
def _numpy(numpy: Function, t: Tensor, /, *, force: bool = False) -> Any:
    if not force:
        raise TypeError(
            "can't convert mps:0 device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return t.detach().clone().numpy(force=True)


@implements("to_dense")
def _to_dense(to_dense: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Densify. A plain CSR matrix, such as a minibatch of counts, takes a quicker way."""
    if args or kwargs or not _is_plain_csr_matrix(t):
        return placement.run(to_dense, (t, *args), kwargs)
    # The same sums as `to_dense`, which first computes a flat index for each value.
    dense = torch.zeros(t.shape, dtype=t.dtype, device=CPU).add_(t)
    count_op(dense.nbytes)
    return transfers.upload(dense)


def _is_plain_csr_matrix(t: Tensor) -> bool:
    is_matrix = t.layout is torch.sparse_csr and t.dim() == 2 and t.dtype is torch.float32
    if not is_matrix or t.requires_grad or internals.hides_values(t):
        return False
    columns = t.col_indices()
    if columns.numel() == 0:
        return False
    first, last = columns.aminmax()  # `add_` would write out of bounds
    return first.item() >= 0 and last.item() < t.shape[1]


def _device_of(t: Tensor) -> torch.device:
    return MPS if isinstance(t, Hosted) else t.device


def _beside(target: Tensor, source: Tensor) -> Tensor:
    """Move a source to where the target of its copy is."""
    if source.is_mps:
        return transfers.download(source)
    return transfers.upload(plain_to(source, target.dtype))


# Functions whose results follow one operand each


@implements("view_as", "expand_as", "reshape_as", "view", "detach", "_values", "data.__get__")
def _like_the_first(function: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Keep a view with the first operand's memory. Of another operand, only the shape is read."""
    result = proxies.original(function)(t, *args, **kwargs)
    return host(result) if isinstance(t, Hosted) else result


@implements("zeros_like", "full_like")
def _like_a_parameter(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Keep an optimizer's state beside a hosted parameter, such as a sparse embedding table."""
    if args and isinstance(args[0], torch.nn.Parameter) and kwargs.keys() <= {"memory_format"}:
        return host(proxies.original(function)(*args, **kwargs))
    return placement.run(function, args, kwargs)


@implements("broadcast_tensors", "atleast_1d", "atleast_2d", "atleast_3d")
def _one_for_each(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    results = proxies.original(function)(*args, **kwargs)
    pairs = zip(operands.tensors((args, kwargs)), operands.tensors(results), strict=True)
    for source, result in pairs:
        if isinstance(source, Hosted):
            host(result)
    return results


@implements("_pack_padded_sequence", "_pad_packed_sequence")
def _with_lengths(function: Function, data: Tensor, /, *args: Any) -> tuple[Tensor, Tensor]:
    """Host the data, and leave the lengths or batch sizes on the CPU, as torch does."""
    values, lengths = proxies.original(function)(data, *args)
    return host(values) if isinstance(data, Hosted) else values, lengths


@implements(
    *("result_type", "is_same_size", "is_set_to", "resize_as_", "resize_as", "_base.__get__"),
    *("_has_compatible_shallow_copy_type", "__reduce_ex__"),
)
def _as_it_is(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that reads no values, so that no operand needs to move."""
    result = proxies.original(function)(*args, **kwargs)
    is_new = operands.name_of(function) == "resize_as" and isinstance(args[0], Hosted)
    return host(result) if is_new else result


@implements("get_device")
def _get_device(function: Function, t: Tensor, /) -> int:
    return 0


# Autograd


@implements("grad.__get__", "_grad.__get__")
def _get_grad(get: Function, t: Tensor, /) -> Tensor | None:
    grad = get(t)
    return None if grad is None else host(grad)


@implements("grad.__set__", "_grad.__set__")
def _set_grad(set_: Function, t: Tensor, grad: Any, /) -> None:
    if isinstance(grad, Tensor) and not isinstance(grad, Hosted):
        grad = plain_to(transfers.download(grad), t.dtype) if grad.is_mps else alias(grad)
    set_(t, grad)


implements("backward")(autograd.backward)
implements("grad")(autograd.grad)
implements("register_hook")(hooks.register_hook)


@implements(functorch.CUSTOM_FUNCTION_CALL)
def _call_custom_function(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Run a custom `autograd.Function` under a transform, seeing what the program sees."""
    with subclasses.with_subclasses():
        return functorch.dispatch_to_transform(function, args, kwargs)


# Copies and text


@implements("__deepcopy__")
def _deepcopy(deepcopy: Function, t: Hosted, memo: dict[int, Any], /) -> Any:
    if not t.is_leaf:
        return deepcopy(t, memo)  # it raises
    if id(t) not in memo:
        leaf = plain_leaf(t)
        leaf.grad = None if t.grad is None else alias(t.grad)
        attributes, leaf.__dict__ = leaf.__dict__, {}
        memo[id(t)] = result = host(copy.deepcopy(leaf, memo))
        with subclasses.with_subclasses():
            result.__dict__.update(copy.deepcopy(attributes, memo))
    return memo[id(t)]


@implements("__repr__")
def _repr(function: Function, t: Hosted, /, *, tensor_contents: str | None = None) -> Any:
    """torch's own text, made from a CPU tensor that has the attributes to be shown."""
    if internals.hides_values(t):
        return function(t, tensor_contents=tensor_contents)
    is_ordinary = t.plain_class in (Tensor, torch.nn.Parameter)
    shown = {"device": MPS, "grad_fn": t.grad_fn, "requires_grad": t.requires_grad}
    stand_in = t.detach()
    stand_in.__class__ = type("tensor" if is_ordinary else type(t).__name__, (Tensor,), shown)
    return subclasses.tensor_as_text(stand_in, tensor_contents=tensor_contents)


@implements("__format__")
def _format(function: Function, t: Tensor, spec: str, /) -> str:
    if t.dim() == 0:
        return format(t.item(), spec)
    with subclasses.with_subclasses():
        return object.__format__(t, spec)


@implements("__iter__")
def _iterate(function: Function, t: Tensor, /) -> Any:
    return iter([host(row) for row in function(t)])


def _by_rows(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Run a `_foreach` op one tensor at a time, if its lists mix hosted and device tensors."""
    lists = [arg for arg in args if isinstance(arg, (list, tuple))]
    if not lists or not any(t.is_mps for t in operands.tensors(lists)):
        return placement.run(function, args, kwargs)

    def call_row(row: operands.Args) -> Any:
        is_hosted = any(isinstance(t, Hosted) for t in operands.tensors((row, kwargs)))
        return placement.run(function, row, kwargs) if is_hosted else function(*row, **kwargs)

    return mapping.call_by_rows(function, args, call_row)
