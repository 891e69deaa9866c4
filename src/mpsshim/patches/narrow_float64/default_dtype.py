"""Under `set_default_dtype(float64)`, `integers / 2` and the like ask MPS for float64.

Covering that takes a wrapper on every pointwise op, so they are put on when float64 first becomes
the default. They then stay, because some programs change the default at every step.
"""

import functools
from typing import Any

import torch

from mpsshim.dtypes import policy
from mpsshim.dtypes.entry import promotion
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, kernels, schemas

# They promote integers as pointwise ops do, without the tag.
_ALSO = {
    *("where", "divide", "true_divide", "floor_divide", "multiply", "subtract", "rsub"),
    *("polygamma", "isclose", "allclose", "logsumexp", "gradient", "cov", "corrcoef"),
    *("trapezoid", "trapz", "cumulative_trapezoid"),
}


def install(edits: Edits) -> None:
    internals.require("Python kernels")

    @functools.cache
    def cover_promotion() -> None:
        _wrap_pointwise(edits)

    def set_default(setter: Function, /, *args: Any, **kwargs: Any) -> None:
        setter(*args, **kwargs)
        if torch.get_default_dtype() is torch.float64:
            cover_promotion()

    edits.wrap(torch, "set_default_dtype", set_default)
    edits.wrap(torch, "set_default_tensor_type", set_default)
    if torch.get_default_dtype() is torch.float64:
        cover_promotion()


def _wrap_pointwise(edits: Edits) -> None:
    names = frozenset(filter(_promotes, schemas.op_names(r"Tensor ")))
    operators = [(torch.Tensor, name) for name in schemas.OPERATORS]
    for owner, name in (*schemas.named(names), *operators):
        edits.wrap(
            owner, name, functools.partial(promotion.call_with_promotion_retry, "narrow_float64")
        )
    kernels.intercept(edits, "aten::where.Scalar", _where)  # backward formulas call it


def _where(
    op: internals.OpOverload, generic: Any, condition: torch.Tensor, chosen: Any, other: Any
) -> Any:
    is_inexact = any(isinstance(number, (float, complex)) for number in (chosen, other))
    if not is_inexact or torch.get_default_dtype() is not torch.float64:
        return generic(condition, chosen, other)
    return policy.promote(torch.where, (condition, chosen, other), {}, "narrow_float64")


def _promotes(name: str) -> bool:
    if name in _ALSO or name.startswith(("special_", "fft_", "arc")):
        return True
    overloads = kernels.overloads(f"aten::{name}")
    return any(torch.Tag.pointwise in kernels.resolve(overload).tags for overload in overloads[:1])
