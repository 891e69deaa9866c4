"""Warn of values that are ruined on their way into a float32 tensor that stands in for float64.

`x.clamp(min=1e-300)` or `x.copy_(timestamps)` names no dtype, so the policy is never asked. Nothing
marks a tensor as narrowed, so these wrappers go on at the first narrowing, for all of MPS's float32.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from mpsshim.dtypes import narrowing
from mpsshim.dtypes.damage import AT_RISK, checked_cast
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, schemas
from mpsshim.pytorch.operands import CPU

_NARROW = narrowing.stand_in(torch.float64)
_SMALLEST, _LARGEST = torch.finfo(_NARROW).tiny, torch.finfo(_NARROW).max
# They combine their operands' values, or store them.
_OF_VALUES = frozenset(
    f"{name}{suffix}"
    for name in """
    add sub rsub mul div true_divide clamp clamp_min clamp_max clip maximum minimum fmax fmin where
    fill masked_fill nan_to_num threshold copy cat stack lt le gt ge eq ne floor_divide remainder
    fmod subtract multiply divide less less_equal greater greater_equal not_equal concat concatenate
    hstack vstack dstack column_stack
    """.split()  # noqa: SIM905
    for suffix in ("", "_")
)
# They store a number or compare with it. Their integer tensors are sizes and indices, not values.
_OF_NUMBERS = frozenset(
    """
    full full_like new_full scalar_tensor index_fill index_fill_ scatter scatter_ logit logit_
    cosine_similarity
    """.split()  # noqa: SIM905
)
_OPERATORS = "add radd iadd sub isub mul rmul imul truediv itruediv mod lt le gt ge eq ne"


def install(edits: Edits) -> None:
    operators = ((Tensor, f"__{name}__") for name in _OPERATORS.split())
    for owner, name in (*schemas.named(_OF_VALUES), *operators):
        edits.wrap(owner, name, _check_operands)
    edits.wrap(Tensor, "__setitem__", _check_assigned)
    for owner, name in schemas.named(_OF_NUMBERS):
        edits.wrap(owner, name, _check_numbers)
    edits.wrap(Tensor, "new_tensor", _check_new_tensor)
    for name in ("tensor", "as_tensor"):
        edits.wrap(torch, name, _check_tensor)
    for name in ("to", "type", "type_as"):
        edits.wrap(Tensor, name, _check_converted)


def _check_operands(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind is Tensor:
            if value.dtype in AT_RISK:
                break
        elif isinstance(value, float):  # NumPy's float64 is one
            if not _SMALLEST <= abs(value) <= _LARGEST and value:
                break
        elif kind is list or kind is tuple:
            break
    else:
        return function(*args, **kwargs)
    given = (*args, *kwargs.values())
    if any(map(_is_narrow, _flat(given))):
        for value in _flat(given):
            _check(value)
    return function(*args, **kwargs)


def _check_assigned(setitem: Function, target: Tensor, index: Any, value: Any, /) -> Any:
    if _is_narrow(target):
        _check(value)
    return setitem(target, index, value)


def _check_converted(convert: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """As in `times.to(x)` and `times.to(x.dtype)`."""
    result = convert(t, *args, **kwargs)
    for value in (*args, *kwargs.values()) if kwargs else args:
        if (value is _NARROW or isinstance(value, Tensor)) and _is_narrow(result):
            _check(t)
    return result


def _check_numbers(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    for value in (*args, *kwargs.values()):
        if isinstance(value, float) and _is_narrow(result):
            _check(value)
    return result


def _check_new_tensor(new_tensor: Function, like: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    result = new_tensor(like, *args, **kwargs)
    _check_data(args[0] if args else kwargs["data"], result)
    return result


def _check_tensor(make: Function, /, *args: Any, **kwargs: Any) -> Any:
    """As in `torch.tensor(times, dtype=x.dtype, device=x.device)`."""
    result = make(*args, **kwargs)
    if kwargs.get("dtype") is _NARROW:
        _check_data(args[0] if args else kwargs["data"], result)
    return result


def _check_data(data: Any, result: Tensor) -> None:
    if _is_narrow(result) and not internals.is_tracing():
        is_ready = isinstance(data, (Tensor, float))
        _check(data if is_ready else torch.tensor(data, dtype=torch.float64, device=CPU))


def _flat(values: tuple[Any, ...]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, (list, tuple)) else (value,)


def _is_narrow(value: object) -> bool:
    is_plain = isinstance(value, Tensor) and not has_torch_function_unary(value)
    return is_plain and value.dtype is _NARROW and value.is_mps  # type: ignore[attr-defined]


def _check(value: object) -> None:
    if isinstance(value, float):
        is_kept = _SMALLEST <= abs(value) <= _LARGEST or not value or not math.isfinite(value)
        if not (is_kept or internals.is_tracing()):
            checked_cast(torch.tensor(value, dtype=torch.float64, device=CPU), _NARROW)
    elif type(value) is Tensor and value.dtype in AT_RISK and not value.is_complex():
        checked_cast(value.detach(), _NARROW)
