"""Redo a call whose operands promoted to float64 although none on MPS was float64."""

from typing import Any

import torch
from torch import Tensor

from . import conversion, operands
from .conversion import NARROW
from .damage import checked_cast
from .operands import Args, Kwargs


def calling(patch: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make the call, and repair it if promotion is what fails."""
    try:
        result = function(*args, **kwargs)
    except (TypeError, RuntimeError) as error:
        if not conversion.is_refusal(error):
            raise
        result = repaired(function, args, kwargs, patch)
        if result is NotImplemented:
            raise
    if result is NotImplemented and isinstance(args[-1], (Tensor, int, float, complex)):
        return repaired(function, args, kwargs, patch)  # an operator turns a TypeError into this
    return result


def repaired(function: Any, args: Args, kwargs: Kwargs, patch: str) -> Any:
    """The result, or NotImplemented if promotion is not the cause.

    There are two causes: a float64 CPU scalar tensor beside a 0-dim or integer MPS tensor, and
    integers turning into the default dtype when that is float64.
    """
    found = list(operands.tensors((args, kwargs)))
    if not any(t.is_mps for t in found):
        return NotImplemented
    written = {id(t) for t in operands.targets(function, args, kwargs)}
    scalars = {id(t) for t in found if t.dtype in NARROW and t.dim() == 0} - written
    integers = set()
    if torch.get_default_dtype() is torch.float64:
        masks = function.__name__.startswith("where")
        integers = {
            id(t)
            for t in found
            if t.is_mps
            and not (t.is_floating_point() or t.is_complex())
            and not (masks and t.dtype is torch.bool)
        } - written
        if masks or not integers:  # Python numbers are promoted too
            args = tuple(_as_tensor(a) if isinstance(a, (float, complex)) else a for a in args)
            integers.add(0)
    if not scalars and not integers:
        return NotImplemented

    def narrow(t: Tensor) -> Tensor:
        if id(t) in scalars:
            return checked_cast(t, NARROW[t.dtype])
        return checked_cast(t, torch.float32) if id(t) in integers else t

    args, kwargs = operands.map_tensors(narrow, (args, kwargs))
    result = function(*args, **kwargs)
    for t in operands.tensors(result):
        if t.dtype in conversion.WIDE:
            conversion.record(
                patch, conversion.WIDE[t.dtype], t, "data" if scalars else "requested"
            )
    return result


def _as_tensor(number: complex) -> Tensor:
    dtype = torch.complex64 if isinstance(number, complex) else torch.float32
    return torch.full((), number, dtype=dtype, device=operands.MPS)
