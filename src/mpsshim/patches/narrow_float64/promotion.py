"""Cover the calls whose result is float64 by type promotion, although no operand on MPS is.

A 0-dim float64 CPU tensor does that to a 0-dim or integer MPS tensor, in any op of several tensors.
A float64 default dtype does it to `integers / 2`, in every pointwise op. The wrappers for that are
put on when float64 first becomes the default, and stay: some programs change it at every step.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from mpsshim.base import settings
from mpsshim.dtypes import modes, policy, scalars
from mpsshim.dtypes.entry import operators, values
from mpsshim.dtypes.entry.values import LARGEST, SMALLEST
from mpsshim.dtypes.request import DOUBLES
from mpsshim.ops import cpu_fallback
from mpsshim.patching.edits import Edits
from mpsshim.patching.facts import (
    EXACT_WAS_SELECTED,
    FLOAT64_WAS_DEFAULT,
    FLOATS_NEED_A_LOOK,
    MPS_IS_USED,
    NARROWED,
)
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use, internals, kernels, operands, schemas, signatures
from mpsshim.pytorch.internals import Place
from mpsshim.pytorch.operands import Args, Kwargs

_PATCH = "narrow_float64"
_FLOAT32 = torch.float32
# The functions of several tensors that promote them. In-place forms keep their target's dtype.
OF_SEVERAL_TENSORS = frozenset(
    """
    add addcdiv addcmul arctan2 atan2 clamp clamp_max clamp_min clip copysign dist div divide
    floor_divide fmax fmin fmod hypot igamma igammac kron ldexp lerp logaddexp logaddexp2 max maximum
    min minimum mul multiply nextafter pow remainder rsub sub subtract true_divide where xlogy
    special_gammainc special_gammaincc special_xlog1py special_xlogy special_zeta
    """.split()  # noqa: SIM905
)
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "mod", "pow")  # `//` calls `floor_divide`
_COMPARISONS = (
    *("lt", "le", "gt", "ge", "eq", "ne"),
    *("less", "less_equal", "greater", "greater_equal", "not_equal"),
)
_SCALING = {"mul", "multiply", "div", "divide", "truediv", "true_divide"}
# Their backward formulas multiply by the operand. `mul_` and `lerp_` are left bare for optimizers.
_SCALING_IN_PLACE = ("__imul__", "__itruediv__", "__ipow__", "div_", "pow_")
# They promote integers as pointwise ops do, without the tag.
_LIKE_POINTWISE = {
    *("polygamma", "isclose", "allclose", "logsumexp", "gradient", "cov", "corrcoef"),
    *("trapezoid", "trapz", "cumulative_trapezoid"),
}


def cover_scalars(edits: Edits) -> None:
    later = first_use.deferred(edits)
    places = [*schemas.named(OF_SEVERAL_TENSORS), *((Tensor, f"__{n}__") for n in _ARITHMETIC)]
    _wrap(later, (place for place in places if place[1] != "__truediv__"), _arithmetic)
    later.wrap(Tensor, "__truediv__", _divide)
    later.wrap(Tensor, "__rmul__", _multiply_reflected)
    for name in _SCALING_IN_PLACE:
        later.wrap(Tensor, name, _scale_in_place)
    edits.when(NARROWED, functools.partial(values.install, covered=places))


def cover_comparisons(edits: Edits) -> None:
    operators = ((Tensor, f"__{name}__") for name in _COMPARISONS[:6])
    names = frozenset(name + suffix for name in _COMPARISONS for suffix in ("", "_"))
    _wrap(first_use.deferred(edits), (*schemas.named(names), *operators), _compare)


def cover_default_dtype(edits: Edits) -> None:
    internals.require("Python kernels")
    watch = edits.nested("setters")
    watch.stays = True  # the default outlasts `mpsshim.disabled()`
    watch.wrap(torch, "set_default_dtype", _set_default)
    watch.wrap(torch, "set_default_tensor_type", _set_default)
    _note_default()
    edits.when(FLOAT64_WAS_DEFAULT, _cover_pointwise)


def _set_default(setter: Function, /, *args: Any, **kwargs: Any) -> None:
    setter(*args, **kwargs)
    _note_default()


def _note_default() -> None:
    if torch.get_default_dtype() is torch.float64:
        FLOAT64_WAS_DEFAULT.establish()
    if FLOAT64_WAS_DEFAULT.holds:
        modes.tell_children()


def _cover_pointwise(edits: Edits) -> None:
    names = frozenset(filter(_promotes_integers, schemas.op_names(r"Tensor ")))
    others = ((Tensor, n) for n in schemas.OPERATORS if n.strip("_") not in _ARITHMETIC)
    retry = functools.partial(operators.call_with_promotion_retry, _PATCH)
    _wrap(first_use.deferred(edits), (*schemas.named(names - OF_SEVERAL_TENSORS), *others), retry)
    kernels.intercept(edits, "aten::where.Scalar", _where)  # backward formulas call it
    if settings.float64_mode() == "auto":
        edits.when(MPS_IS_USED, lambda edits: EXACT_WAS_SELECTED.establish())


def _wrap(edits: Edits, places: Iterable[Place], wrapper: Function) -> None:
    for owner, name in places:
        edits.wrap_if_present(owner, name, wrapper)


def _arithmetic(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Look at the operands, and repair a promotion. Plain float32 arithmetic needs neither."""
    if not kwargs and len(args) == 2:
        first, second = args
        if type(second) is float:
            if SMALLEST <= second <= LARGEST and not FLOAT64_WAS_DEFAULT.holds:
                return function(first, second)
        elif (
            type(first) is type(second) is Tensor
            and not has_torch_function(args)
            and first.dtype is second.dtype is _FLOAT32
        ):
            return function(first, second)
    if any(isinstance(value, complex) for value in (*args, *kwargs.values())):
        args, kwargs = _with_complex_tensor(function, args, kwargs)
    scalars.note((*args, *kwargs.values()))
    if NARROWED.holds:
        values.check_operands(args, kwargs)
    return scalars.noted(operators.call_with_promotion_retry(_PATCH, function, *args, **kwargs))


def _divide(divide: Function, t: Tensor, /, other: Any, rounding_mode: str | None = None) -> Any:
    """`_arithmetic` with a cheaper signature, since Adam divides once for each parameter."""
    if rounding_mode is not None:
        return _arithmetic(divide, t, other, rounding_mode=rounding_mode)
    if type(other) is float and (
        not FLOATS_NEED_A_LOOK.holds
        or (SMALLEST <= other <= LARGEST and not FLOAT64_WAS_DEFAULT.holds)
    ):
        return divide(t, other)
    return _arithmetic(divide, t, other)


def _compare(compare: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Make `loss < best` on the CPU, as MPS refuses it. Narrowed, a near tie would go the wrong way."""
    pair = (*args, *(value for name, value in kwargs.items() if name != "out")) if kwargs else args
    if len(pair) == 2 and isinstance(pair[1], Tensor) and _are_compared_as_doubles(*pair):
        return cpu_fallback.on_cpu(compare, args, kwargs, _PATCH, "it compares in float64")
    return compare(*args, **kwargs)


def _are_compared_as_doubles(a: Any, b: Tensor) -> bool:
    if not isinstance(a, Tensor) or has_torch_function((a, b)) or a.is_mps == b.is_mps:
        return False
    scalar = b if a.is_mps else a
    is_double_scalar = scalar.dtype in DOUBLES and scalar.is_cpu and scalar.dim() == 0
    return is_double_scalar and torch.result_type(a, b) in DOUBLES


def _multiply_reflected(multiply: Function, t: Tensor, /, other: Any) -> Any:
    if type(other) is not float and isinstance(other, complex):
        other = _with_complex_tensor(multiply, (t, other), {})[0][1]
    return multiply(t, other)


def _with_complex_tensor(function: Function, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Give a complex factor or divisor the precision of the 0-dim MPS tensor that it meets.

    torch keeps such a number as complex128, and backward forgets that it was only a number.
    """
    given = (*args, *kwargs.values())
    if has_torch_function(given) or signatures.plain_name(function.__name__) not in _SCALING:
        return args, kwargs
    t = next((t for t in given if isinstance(t, Tensor)), None)
    if t is None or not t.is_mps or t.dim() or not operands.is_inexact(t):
        return args, kwargs

    def as_tensor(value: Any) -> Any:
        if not isinstance(value, complex):
            return value
        return torch.tensor(value, dtype=torch.result_type(t, value), device=operands.CPU)

    return tuple(map(as_tensor, args)), {name: as_tensor(value) for name, value in kwargs.items()}


def _scale_in_place(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Narrow the scalar in `loss *= scalar`, which works as it is, but would fail in backward."""
    if len(args) > 1 and isinstance(args[1], Tensor) and not has_torch_function(args):
        target, other = args[:2]
        scalars.note([other])
        promotes = other.dtype in DOUBLES and target.is_mps and target.dim() == other.dim() == 0
        if promotes and (target.requires_grad or other.requires_grad):
            with modes.float64("narrow"):  # the target keeps its dtype in any mode
                return policy.promote(function, args, kwargs, _PATCH)
    elif len(args) > 1 and isinstance(args[1], complex):
        args, kwargs = _with_complex_tensor(function, args, kwargs)
    return function(*args, **kwargs)


def _where(
    op: internals.OpOverload, generic: Function, condition: Tensor, chosen: Any, other: Any
) -> Any:
    """Serve backward formulas, which run on the device because their operands are float32."""
    is_inexact = any(isinstance(number, (float, complex)) for number in (chosen, other))
    if not is_inexact or torch.get_default_dtype() is not torch.float64:
        return generic(condition, chosen, other)
    if modes.is_exact() and not internals.is_in_backward():
        return generic(condition, chosen, other)  # it is refused, and the wrapper repairs that
    with modes.float64("narrow"):
        return policy.promote(torch.where, (condition, chosen, other), {}, _PATCH)


def _promotes_integers(name: str) -> bool:
    is_of_a_family = name.startswith(("special_", "fft_", "arc"))
    return name in _LIKE_POINTWISE or is_of_a_family or signatures.is_pointwise(name)
