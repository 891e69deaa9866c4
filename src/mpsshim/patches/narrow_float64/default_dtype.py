"""Under `set_default_dtype(float64)`, `integers / 2` and the like ask MPS for float64.

Covering that takes a wrapper on every pointwise op, so they are there only while that is the
default dtype.
"""

from typing import Any

import torch

from ...edits import Edits
from ..shared import conversion, functions, kernels, promotion

# They promote integers as pointwise ops do, without the tag.
_ALSO = {"where", "divide", "true_divide", "multiply", "subtract", "logsumexp", "trapezoid"}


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
    names = frozenset(filter(_promotes, functions.op_names(r"\(Tensor ")))
    operators = [(torch.Tensor, name) for name in functions.OPERATORS]
    for owner, name in (*functions.named(names), *operators):
        edits.wrap(owner, name, _promoting)


def _promotes(name: str) -> bool:
    if name in _ALSO or name.startswith(("special_", "fft_", "arc")):
        return True
    overloads = kernels.overloads(f"aten::{name}")
    return any(torch.Tag.pointwise in kernels.resolve(overload).tags for overload in overloads[:1])


def _promoting(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = function(*args, **kwargs)
    except (TypeError, RuntimeError) as error:
        if not conversion.is_refusal(error):
            raise
        result = promotion.repaired(function, args, kwargs, "narrow_float64")
        if result is NotImplemented:
            raise
    if result is NotImplemented and isinstance(args[-1], (torch.Tensor, int, float, complex)):
        return promotion.repaired(
            function, args, kwargs, "narrow_float64"
        )  # an operator's TypeError
    return result
