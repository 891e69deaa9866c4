"""One request for a dtype that MPS lacks."""

from typing import NamedTuple

import torch

# The dtypes that have more precision than MPS offers.
DOUBLES = frozenset((torch.float64, torch.complex128))


class Request(NamedTuple):
    """A dtype that is asked of MPS. It is `named` if the code chose it, by `dtype=`, `.double()`
    or the default dtype, and not if it was taken from a tensor or an array."""

    dtype: torch.dtype
    named: bool
    patch: str  # the patch that answers for it in the report
    name: str | None = None  # of the parameter or buffer


def double_of(dtype: torch.dtype) -> torch.dtype:
    """float64 or complex128 for any floating or complex dtype; others as they are."""
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype
