"""Under `set_default_dtype(float64)`, `integers / 2` and the like ask MPS for float64.

Covering that takes a wrapper on every pointwise op, so they are there only while that is the
default dtype.
"""

import functools
from typing import Any

import torch

from ...edits import Edits
from ..shared import functions, kernels, promotion

# They promote integers as pointwise ops do, without the tag.
_ALSO = {
    *(
        "where",
        "divide",
        "true_divide",
        "floor_divide",
        "multiply",
        "subtract",
        "rsub",
        "polygamma",
    ),
    *("isclose", "allclose", "logsumexp", "gradient", "cov", "corrcoef"),
    *("trapezoid", "trapz", "cumulative_trapezoid"),
}


def install(edits: Edits) -> None:
    active: list[Edits] = []

    def update() -> None:
        wanted = torch.get_default_dtype() is torch.float64
        if wanted and not active:
            active.append(Edits(f"{edits.name}.default_dtype"))
            _wrap_pointwise(active[0])
        elif not wanted:
            undo()

    def undo() -> None:
        while active:
            active.pop().undo()

    def set_default(setter: Any, /, *args: Any, **kwargs: Any) -> None:
        setter(*args, **kwargs)
        update()

    edits.on_undo(undo)
    edits.wrap(torch, "set_default_dtype", set_default)
    edits.wrap(torch, "set_default_tensor_type", set_default)
    update()


def _wrap_pointwise(edits: Edits) -> None:
    names = frozenset(filter(_promotes, functions.op_names(r"Tensor ")))
    operators = [(torch.Tensor, name) for name in functions.OPERATORS]
    for owner, name in (*functions.named(names), *operators):
        edits.wrap(owner, name, functools.partial(promotion.calling, "narrow_float64"))
    kernels.intercept(edits, "aten::where.Scalar", _where)  # backward formulas call it


def _where(op: Any, generic: Any, condition: torch.Tensor, chosen: Any, other: Any) -> Any:
    if not any(isinstance(number, (float, complex)) for number in (chosen, other)):
        return generic(condition, chosen, other)
    return promotion.repaired(torch.where, (condition, chosen, other), {}, "narrow_float64")


def _promotes(name: str) -> bool:
    if name in _ALSO or name.startswith(("special_", "fft_", "arc")):
        return True
    overloads = kernels.overloads(f"aten::{name}")
    return any(torch.Tag.pointwise in kernels.resolve(overload).tags for overload in overloads[:1])
