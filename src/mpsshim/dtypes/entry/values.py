"""Warn of values that are ruined on their way into a float32 tensor that stands in for float64.

`x.clamp(min=1e-300)` or `x.copy_(timestamps)` names no dtype, so the policy is never asked. These
wrappers go on at the first narrowing. Only memory that was itself narrowed is known to stand in for
float64, so beside any other float32 tensor the check never waits for the GPU, and never raises.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from mpsshim.dtypes import narrowing
from mpsshim.dtypes.damage import AT_RISK, checked_cast
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, schemas
from mpsshim.pytorch.internals import Place
from mpsshim.pytorch.operands import CPU, Args, Kwargs

_NARROW = narrowing.stand_in(torch.float64)
SMALLEST, LARGEST = torch.finfo(_NARROW).tiny, torch.finfo(_NARROW).max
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


def install(edits: Edits, covered: Collection[Place]) -> None:
    """`covered` are the functions whose own wrapper calls `check_operands`."""
    operators = ((Tensor, f"__{name}__") for name in _OPERATORS.split())
    for owner, name in (*schemas.named(_OF_VALUES), *operators):
        if (owner, name) not in covered:
            edits.wrap(owner, name, _with_checked_operands)
    edits.wrap(Tensor, "__setitem__", _check_assigned)
    for owner, name in schemas.named(_OF_NUMBERS):
        edits.wrap(owner, name, _check_numbers)
    edits.wrap(Tensor, "new_tensor", _check_new_tensor)
    for name in ("tensor", "as_tensor"):
        edits.wrap(torch, name, _check_tensor)
    for name in ("type", "type_as"):
        edits.wrap(Tensor, name, _check_cast)


def check_operands(args: Args, kwargs: Kwargs) -> None:
    given = list(_flat((*args, *kwargs.values())))
    if at_risk := list(filter(_is_at_risk, given)):
        _check(at_risk, beside=given)


def check_converted(t: Tensor, result: Tensor, args: Args) -> None:
    """As in `times.to(x)` and `times.to(x.dtype)`."""
    if _is_narrow(result):
        _check([t], beside=[result, *args])


def _with_checked_operands(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 2 and not kwargs and type(args[0]) is Tensor:  # as in an optimizer's step
        first, second = args
        if type(second) is int or (type(second) is float and SMALLEST <= abs(second) <= LARGEST):
            return function(first, second)
    check_operands(args, kwargs)
    return function(*args, **kwargs)


def _check_assigned(setitem: Function, target: Tensor, index: Any, value: Any, /) -> Any:
    _check([value], beside=[target])
    return setitem(target, index, value)


def _check_cast(convert: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    result = convert(t, *args, **kwargs)
    check_converted(t, result, args)
    return result


def _check_numbers(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    if _is_narrow(result):
        _check([v for v in (*args, *kwargs.values()) if isinstance(v, float)], [result, *args])
    return result


def _check_new_tensor(new_tensor: Function, like: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    result = new_tensor(like, *args, **kwargs)
    _check_data(args[0] if args else kwargs["data"], result, like)
    return result


def _check_tensor(make: Function, /, *args: Any, **kwargs: Any) -> Any:
    """As in `torch.tensor(times, dtype=x.dtype, device=x.device)`."""
    result = make(*args, **kwargs)
    if kwargs.get("dtype") is _NARROW:
        _check_data(args[0] if args else kwargs["data"], result)
    return result


def _check_data(data: Any, result: Tensor, like: Tensor | None = None) -> None:
    if _is_narrow(result) and not internals.is_tracing():
        is_ready = isinstance(data, (Tensor, float))
        wide = data if is_ready else torch.tensor(data, dtype=torch.float64, device=CPU)
        _check([wide], beside=[result, like])


def _flat(values: tuple[Any, ...]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, (list, tuple)) else (value,)


def _is_narrow(value: Any) -> bool:
    is_plain = isinstance(value, Tensor) and not has_torch_function_unary(value)
    return is_plain and value.dtype is _NARROW and value.is_mps


def _is_at_risk(value: Any) -> bool:
    if isinstance(value, float):  # NumPy's float64 is one
        return not SMALLEST <= abs(value) <= LARGEST and bool(value) and math.isfinite(value)
    is_plain = type(value) is Tensor and not has_torch_function_unary(value)
    return is_plain and value.dtype in AT_RISK and not value.is_complex()


def _check(values: list[Any], beside: list[Any]) -> None:
    for value in filter(_is_at_risk, values):
        if (targets := list(filter(_is_narrow, beside))) and not internals.is_tracing():
            is_certain = any(map(narrowing.was_narrowed, targets))
            if isinstance(value, float):
                value = torch.tensor(value, dtype=torch.float64, device=CPU)
            if is_certain or value.is_cpu:
                checked_cast(value.detach(), _NARROW, may_raise=is_certain)
