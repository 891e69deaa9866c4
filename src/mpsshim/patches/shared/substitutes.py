"""The table of dtypes that are being replaced on MPS, and a conversion that obeys it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import conversion


class Substitute(NamedTuple):
    dtype: torch.dtype
    patch: str


SUBSTITUTES: dict[torch.dtype, Substitute] = {}


def convert(
    t: Tensor,
    device: torch.device | None,
    dtype: torch.dtype | None,
    origin: str | None = None,
    **options: Any,
) -> Tensor | None:
    """`t.to(device, dtype)` where MPS would refuse it; None where torch needs no help."""
    target, asked = (device or t.device).type, dtype or t.dtype
    if substitute := SUBSTITUTES.get(asked):
        if target == "mps":
            return conversion.to_mps(t, asked, *substitute, origin=origin, **options)
        if target == "cpu" and t.is_mps:
            return conversion.to_cpu(t, asked, substitute.patch, **options)
    elif target == "mps" and t.requires_grad and t.dtype in SUBSTITUTES:
        return t.to(asked).to(device, **options)  # in one step, backward would widen on the GPU
    return None
