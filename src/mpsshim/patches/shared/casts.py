"""Dtype substitution, and waiting, in the methods that convert or copy a tensor.

They look before they call: torch 2.14 raises nothing where a copy to float64 fails. A call that
`__torch_function__` will take is passed on, and is seen again when that handler makes it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary, has_torch_function_variadic

from ...edits import Edits
from ...leases import shared
from ...wrappers import Wrapper
from . import conversion, non_blocking, tensor_types
from .damage import checked_cast
from .operands import CPU
from .substitutes import SUBSTITUTES, convert

_Dtype = torch.dtype


@shared
def install(edits: Edits) -> None:
    edits.wrap(Tensor, "to", _to)
    edits.wrap(Tensor, "type", _type)
    edits.wrap(Tensor, "type_as", _type_as)
    edits.wrap(Tensor, "copy_", _copy)
    edits.wrap(Tensor, "__setitem__", _setitem)
    edits.wrap(Tensor, "double", _cast_to(torch.float64))
    edits.wrap(Tensor, "cdouble", _cast_to(torch.complex128))


def _to(to: Any, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if has_torch_function_unary(t):
        return to(t, *args, **kwargs)
    if t.dtype not in SUBSTITUTES:  # is it non-blocking, or is a dtype named, even as `float`?
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind is _Dtype:
                if value in SUBSTITUTES:
                    break
            elif kind is not str and (value is True or kind is type or isinstance(value, Tensor)):
                break
        else:
            return to(t, *args, **kwargs)
    try:
        device, dtype, options = conversion.parse_to(*args, **kwargs)
    except (TypeError, RuntimeError):
        result = None  # torch says below what is wrong with them
    else:
        result = convert(t, device, dtype, **options)
    if result is None:
        args, kwargs = non_blocking.made_safe("to", t, args, kwargs)
        return to(t, *args, **kwargs)
    return result


def _cast_to(dtype: torch.dtype) -> Wrapper:
    def cast(original: Any, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if args or has_torch_function_unary(t) or not t.is_mps or dtype not in SUBSTITUTES:
            return original(t, *args, **kwargs)
        return convert(t, None, dtype, **kwargs)

    return cast


def _type(type_: Any, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if not has_torch_function_unary(t) and t.is_mps:
        device, dtype = tensor_types.parse(tensor_types.first_argument(args, kwargs))
        if dtype in SUBSTITUTES and device in (None, "cpu"):
            return convert(t, CPU if device else None, dtype)
    return type_(t, *args, **kwargs)


def _type_as(type_as: Any, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    other: Any = args[0] if args else kwargs.get("other")
    if _differ(t, other) and (result := convert(t, other.device, other.dtype)) is not None:
        return result
    return type_as(t, *args, **kwargs)


def _copy(copy: Any, target: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    source: Any = args[0] if args else kwargs.get("other", kwargs.get("src"))
    if _differ(target, source) and (ready := _for_copy(target, source)) is not None:
        return copy(target, ready)
    if (kwargs or len(args) > 1) and not has_torch_function_unary(target):
        args, kwargs = non_blocking.made_safe("copy_", target, args, kwargs)
    return copy(target, *args, **kwargs)


def _setitem(setitem: Any, target: Tensor, index: Any, value: Any, /) -> Any:
    ready = _for_copy(target, value) if _differ(target, value) else None
    return setitem(target, index, value if ready is None else ready)


def _differ(t: Tensor, other: Any) -> bool:
    return (
        isinstance(other, Tensor)
        and not has_torch_function_variadic(t, other)
        and t.dtype is not other.dtype
    )


def _for_copy(target: Tensor, source: Tensor) -> Tensor | None:
    """The source in a form that can be copied into the target; None if it is fine as it is."""
    if source.is_mps and target.is_cpu:
        return convert(source, CPU, target.dtype)
    substitute = SUBSTITUTES.get(source.dtype)
    if target.is_mps and source.is_cpu and substitute and substitute.dtype is target.dtype:
        return checked_cast(source, target.dtype)
    return None
