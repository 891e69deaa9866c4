"""Wrap `to`, `type` and `copy_` and their kin: ask the policy about dtypes that MPS lacks.

They look before they call: torch 2.14 raises nothing where a copy to float64 fails. A call that
`__torch_function__` will take is passed on, and is seen again when that handler makes it.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, is_grad_enabled
from torch.overrides import (
    has_torch_function,
    has_torch_function_unary,
    has_torch_function_variadic,
)

from mpsshim.dtypes import policy, scalars
from mpsshim.dtypes.damage import AT_RISK
from mpsshim.dtypes.entry import tensor_type, values
from mpsshim.dtypes.policy import CLAIMED
from mpsshim.patching.edits import Edits
from mpsshim.patching.facts import NARROWED
from mpsshim.patching.proxies import Function
from mpsshim.patching.shared_edits import shared
from mpsshim.pytorch import arguments, first_use, internals
from mpsshim.pytorch.operands import Args, Kwargs, names_mps

CopyMethod = Literal["to", "copy_"]
CopyHook = Callable[[CopyMethod, Tensor, Args, Kwargs], tuple[Args, Kwargs]]
WriteMethod = Literal["copy_", "__setitem__"]
DownloadHook = Callable[[WriteMethod, Tensor, Tensor], Tensor]  # takes the target and the source

_Dtype, _STRIDED, _DEVICES = torch.dtype, torch.strided, (str, torch.device)
_copy_hooks: dict[str, CopyHook] = {}
_download_hooks: dict[str, DownloadHook] = {}


class _Thread(threading.local):
    skips: object = None


# `to` is called through this, as `around_to(to, *args, **kwargs)`, unless this thread skips it.
around_to: Function | None = None
this_thread = _Thread()
before_inference_to: Callable[[Tensor], None] | None = None  # a `to` without gradients calls it


@shared
def install(edits: Edits) -> None:
    internals.require("conversions")
    later = first_use.deferred(edits)
    later.wrap(Tensor, "to", _to)
    later.wrap(Tensor, "type_as", _type_as)
    later.wrap(Tensor, "copy_", _copy)
    later.wrap(Tensor, "__setitem__", _setitem)
    later.wrap(*internals.COPY_EACH, _copy_each)
    later.wrap(Tensor, "double", _cast_to(torch.float64))
    later.wrap(Tensor, "cdouble", _cast_to(torch.complex128))
    tensor_type.install(edits)


def adjust_copies(edits: Edits, hook: CopyHook) -> None:
    """Let a patch change the arguments of a `to` or `copy_` that may be non-blocking."""
    install(edits)
    edits.put(_copy_hooks, edits.name, hook)


def adjust_downloads(edits: Edits, hook: DownloadHook) -> None:
    """Let a patch replace an MPS tensor that is about to be written into a CPU tensor."""
    install(edits)
    edits.put(_download_hooks, edits.name, hook)


def _to(to: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if around_to is not None and this_thread.skips is not around_to:
        return around_to(functools.partial(_to, to), t, *args, **kwargs)
    if has_torch_function_unary(t):
        return to(t, *args, **kwargs)
    if not is_grad_enabled() and before_inference_to is not None:
        before_inference_to(t)
    dtype = t.dtype
    if dtype not in CLAIMED and t.layout is _STRIDED and not t.is_nested:
        if not kwargs and len(args) == 1 and type(args[0]) in _DEVICES:
            result = to(t, args[0])
            return scalars.noted(result, t) if result.requires_grad else result
        # Fast path: skip parsing unless an argument may be such a dtype, or `non_blocking=True`.
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind is _Dtype:
                if value in CLAIMED or dtype in AT_RISK:
                    break
            elif kind is not str and (value is True or kind is type or isinstance(value, Tensor)):
                break
        else:
            result = to(t, *args, **kwargs)
            return scalars.noted(result, t) if result.requires_grad else result
    elif dtype in CLAIMED and not kwargs and len(args) == 1 and names_mps(args[0]):  # a batch
        request = policy.request(dtype, False)
        if request is not None and t.layout is _STRIDED and not t.is_nested:
            return policy.policy_for(request).to_mps(t, request)
    if has_torch_function((*args, *kwargs.values())):  # as in `t.to(hosted)`
        return to(t, *args, **kwargs)
    asked = arguments.parse_to(args, kwargs)
    if asked is not None:  # otherwise torch says below what is wrong with the arguments
        result = policy.convert(t, asked.device, asked.dtype, named=asked.named, **asked.options)
        if result is not None:
            return result
    args, kwargs = _adjusted("to", t, args, kwargs)
    result = scalars.noted(to(t, *args, **kwargs), t)
    if NARROWED.holds and asked is not None and asked.dtype is not None:
        values.check_converted(t, result, args)
    return result


def _cast_to(dtype: torch.dtype) -> Function:
    def cast(original: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if args or has_torch_function_unary(t) or not t.is_mps:
            return scalars.noted(original(t, *args, **kwargs))
        result = policy.convert(t, None, dtype, **kwargs)
        return original(t, **kwargs) if result is None else result

    return cast


def _type_as(type_as: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    other: Any = args[0] if args else kwargs.get("other")
    if _differ_in_dtype(t, other):
        result = policy.convert(t, other.device, other.dtype, named=False)
        if result is not None:
            return result
    return scalars.noted(type_as(t, *args, **kwargs))


def _copy(copy: Function, target: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    source: Any = args[0] if args else kwargs.get("other", kwargs.get("src"))
    if (ready := _ready_to_write("copy_", target, source)) is not source:
        return copy(target, ready)
    if (kwargs or len(args) > 1) and not has_torch_function_variadic(target, source):
        args, kwargs = _adjusted("copy_", target, args, kwargs)
    return copy(target, *args, **kwargs)


def _copy_each(copy_each: Function, /, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip(("self", "src"), args, strict=False)) | kwargs
    targets, sources = named.pop("self", None), named.pop("src", None)
    are_lists = isinstance(targets, (list, tuple)) and isinstance(sources, (list, tuple))
    if not (are_lists and len(targets) == len(sources)) or not all(map(torch.is_tensor, targets)):
        return copy_each(*args, **kwargs)  # torch says what is wrong
    ready = [_ready_to_write("copy_", *pair) for pair in zip(targets, sources, strict=True)]
    return copy_each(targets, ready, *args[2:], **named)


def _setitem(
    setitem: Callable[[Tensor, Any, Any], None], target: Tensor, index: Any, value: Any, /
) -> None:
    return setitem(target, index, _ready_to_write("__setitem__", target, value))


def _ready_to_write(method: WriteMethod, target: Tensor, source: Any) -> Any:
    """What to write into `target` in place of `source`, which is usually `source` itself."""
    if not isinstance(source, Tensor) or has_torch_function_variadic(target, source):
        return source
    if target.dtype is not source.dtype:
        ready = policy.ready_to_copy(source, target)
        if ready is not None:
            return ready
    if target.is_cpu and source.is_mps:
        for hook in list(_download_hooks.values()):
            source = hook(method, target, source)
    return source


def _differ_in_dtype(t: Tensor, other: object) -> bool:
    return (
        isinstance(other, Tensor)
        and not has_torch_function_variadic(t, other)
        and t.dtype is not other.dtype
    )


def _adjusted(method: CopyMethod, t: Tensor, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    for hook in list(_copy_hooks.values()):
        args, kwargs = hook(method, t, args, kwargs)
    return args, kwargs
