"""LU factorization without pivoting, for which torch has only a CUDA kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_RESULTS: Any = torch.return_types


def lu_factor_ex(A: Tensor, *, check_errors: bool = False) -> Any:
    """`info` counts from 1 to the first pivot that is zero, and is 0 if there is none."""
    packed = _eliminate(A)
    is_zero = packed.diagonal(0, -2, -1) == 0
    pivots = torch.arange(1, is_zero.size(-1) + 1, dtype=torch.int32, device=A.device)
    before_first = (is_zero.cumsum(-1) == 0).sum(-1)
    info = torch.where(is_zero.any(-1), before_first + 1, 0).int()
    if check_errors and info.any():
        raise RuntimeError("torch.linalg.lu_factor: a pivot is zero, and pivot=False was given")
    return _RESULTS.linalg_lu_factor_ex((packed, pivots.expand_as(is_zero).contiguous(), info))


def lu_factor(A: Tensor) -> Any:
    return _RESULTS.linalg_lu_factor(lu_factor_ex(A, check_errors=True)[:2])


def lu(A: Tensor) -> Any:
    """`P` is empty, as on CUDA."""
    packed, (rows, columns) = _eliminate(A), A.shape[-2:]
    rank = min(rows, columns)
    lower = packed[..., :rank].tril(-1) + torch.eye(rows, rank, dtype=A.dtype, device=A.device)
    return _RESULTS.linalg_lu((A.new_empty(0), lower, packed[..., :rank, :].triu()))


def _eliminate(A: Tensor) -> Tensor:
    """Gaussian elimination. The multipliers stand below the diagonal, and U from it upwards."""
    packed = A.clone()
    for k in range(min(A.size(-2) - 1, A.size(-1))):
        row = packed[..., k : k + 1, k:].clone()
        multipliers = packed[..., k + 1 :, k : k + 1].clone() / row[..., :1]
        packed[..., k + 1 :, k + 1 :] -= multipliers * row[..., 1:]
        packed[..., k + 1 :, k : k + 1] = multipliers
    return packed


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "lu": lu,
    "lu_factor": lu_factor,
    "lu_factor_ex": lu_factor_ex,
}
