"""The hosted tensor's `__torch_function__`: the op table first, then the common case, quickly."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mpsshim.dtypes.hosted import op_table, placement, shared_values
from mpsshim.dtypes.hosted.tensor import Hosted, hosted_class
from mpsshim.patching import proxies
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import operands, signatures, subclasses
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import Args, Kwargs
from mpsshim.pytorch.subclasses import (
    call_without_subclasses,
    subclasses_are_on,
    without_subclasses,
)
from mpsshim.recording.float64_work import count_op

_ORDINARY = frozenset((Hosted, hosted_class(nn.Parameter)))
_WITHOUT_HANDLER = _ORDINARY | {Tensor}
# Arguments of these types need no look: they hold no other tensor, device or generator.
_SIMPLE = _ORDINARY | {int, float, bool, str, type(None), slice, type(...), torch.Size, torch.dtype}
_STAY_HOSTED = frozenset((torch.float64, torch.complex128, torch.bool, torch.int64))
_STRIDED = torch.strided
# Runs a function of the program's own, whose ops then come here one by one. Newer releases have it.
_run_body = getattr(torch.overrides, "redispatch_function", None)


def torch_function(
    cls: type, function: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    if shared_values.links:
        with shared_values.in_step((args, kwargs)):
            return _dispatch(function, types, args, kwargs)
    return _dispatch(function, types, args, kwargs)


def _dispatch(function: Function, types: Any, args: Args, kwargs: Kwargs | None) -> Any:
    call = _quick_call(function)
    if call is not None and not (kwargs and "device" in kwargs):
        for arg in (*args, *kwargs.values()) if kwargs else args:
            if type(arg) not in _SIMPLE and not _is_simple_sequence(arg):
                break
        else:
            return wrap_result(call_without_subclasses(call, (), args, kwargs or {}))
        if len(args) == 2 and not kwargs and _is_hosted_beside_cpu(*args):
            result = call_without_subclasses(call, (), args)
            if type(result) is Tensor:
                return result if result is args[1] else wrap_result(result)
            return operands.map_tensors(lambda t: t if t is args[1] else wrap_result(t), result)
    if _WITHOUT_HANDLER.issuperset(types):
        if _run_body and not subclasses.torch_name(function):
            return _run_body(function, types, args, kwargs)
        return _run(function, args, kwargs or {})
    return _run_among_other_classes(function, types, args, kwargs or {})


def wrap_result(result: Any) -> Any:
    """Host or upload the result of a call whose operands were all hosted."""
    if type(result) is Tensor and result.dtype in _STAY_HOSTED and result.layout is _STRIDED:
        count_op(result.nbytes)
        result.__class__ = Hosted
        return result
    if not isinstance(result, (Tensor, tuple, list)):
        return result
    with without_subclasses():
        if nbytes := operands.nbytes(result):
            count_op(nbytes)
        return operands.map_tensors(placement.host_or_upload, result)


def _is_hosted_beside_cpu(first: object, second: object) -> bool:
    """Whether a call is like `x - constant`, with a constant that a library never moved."""
    return type(first) in _ORDINARY and type(second) is Tensor and second.is_cpu


def _is_simple_sequence(arg: object) -> bool:
    return (type(arg) is tuple or type(arg) is list) and _SIMPLE.issuperset(map(type, arg))


@functools.lru_cache(maxsize=4096)
def _quick_call(function: Function) -> Function | None:
    """What to call when all operands are hosted; None if the function always needs a closer look."""
    is_special = isinstance(function, OpOverload) or op_table.handler_of(function) is not None
    name = subclasses.torch_name(function)
    if is_special or not name or signatures.ignores_operands_device(name):
        return None
    return proxies.original(function)


def _run(function: Function, args: Args, kwargs: Kwargs) -> Any:
    with without_subclasses():
        if isinstance(function, OpOverload) and subclasses.is_inside_dispatch_mode():
            return function(*args, **kwargs)  # C++ made this call, and knows where its tensors are
        if handler := op_table.handler_of(function):
            return handler(function, *args, **kwargs)
        return placement.run(function, args, kwargs)


def _run_among_other_classes(function: Function, types: Any, args: Args, kwargs: Kwargs) -> Any:
    """Let another class's handler go first, and place the call when that handler makes it."""
    if not all(issubclass(kind, Tensor) for kind in types):
        return NotImplemented  # it unwraps its own objects, and calls again
    plain = (kind.plain_class if issubclass(kind, Hosted) else kind for kind in types)
    others = tuple(dict.fromkeys(filter(subclasses.has_own_handler, plain)))
    for kind in others:
        handle: Callable[..., Any] = kind.__torch_function__
        with _Placing():
            result = handle(function, others, args, kwargs)
        if result is not NotImplemented:
            return result
    return NotImplemented if others else _run(function, args, kwargs)


class _Placing(TorchFunctionMode):
    """Runs each call of another class's handler where its operands belong.

    Such a handler turns subclasses off, and with them the hosted class's own.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        found = () if subclasses_are_on() else operands.tensors((args, kwargs))
        if any(isinstance(t, Hosted) for t in found):
            return _run(func, args, kwargs)
        return func(*args, **kwargs)
