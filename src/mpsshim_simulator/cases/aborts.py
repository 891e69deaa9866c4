"""A call that triggers each fault of `faults/aborts.py`, except those that need gigabytes."""

import contextlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .inputs import Case, values, with_gradients


def _rank_5(device: str) -> Tensor:
    return values(device, 3, 2, 2, 2, 2)


def _refuses_mixed_dtypes(product: Callable[[Tensor, Tensor], Tensor], *shape: int) -> Case:
    def case(device: str) -> Tensor:
        try:
            product(values(device, *shape), values(device, *shape, dtype=torch.float16))
        except RuntimeError:
            return torch.tensor(True)
        return torch.tensor(False)

    return case


def _batch_norm_dtypes(device: str) -> list[Tensor]:
    mean, variance = values(device, 3), values(device, 3)
    x = values(device, 4, 3, 2, 2, dtype=torch.float16)
    return with_gradients(lambda x: F.batch_norm(x, mean, variance), x)


def _batch_norm_3d(device: str) -> Tensor:
    x = values(device, 2, 4, 3, 5, 6).permute(0, 2, 1, 4, 3)
    return F.batch_norm(x, None, None, training=True)


def _nll_loss_dtypes(device: str) -> Tensor:
    """The CPU refuses this call and a Mac may run it, so only an abort is a failure."""
    weight, target = values(device, 3), torch.tensor([0, 2], device=device)
    x = values(device, 2, 3, dtype=torch.float16)
    with contextlib.suppress(RuntimeError):
        with_gradients(lambda x: F.nll_loss(x, target, weight), x)
    return target


# Keyed by the name of the fault that each case triggers.
ABORT_CASES: dict[str, Case] = {
    "scan_axis": lambda d: with_gradients(lambda x: x.cumsum(0) + x.cumprod(0), _rank_5(d)),
    "sort_axis": lambda d: list(_rank_5(d).sort(0)),
    "topk_axis": lambda d: list(_rank_5(d).topk(2, 0)),
    "median_axis": lambda d: list(_rank_5(d).median(0)),
    "any_all_rank": lambda d: [(_rank_5(d) > 2).any(0), (_rank_5(d) > 1).all()],
    "batch_norm_dtypes": _batch_norm_dtypes,
    "batch_norm_3d_strides": _batch_norm_3d,
    "mm_dtypes": _refuses_mixed_dtypes(lambda a, b: a.mm(b), 3, 3),
    "bmm_dtypes": _refuses_mixed_dtypes(lambda a, b: a.bmm(b), 2, 3, 3),
    "nll_loss_dtypes": _nll_loss_dtypes,
    "linear_vector_weight": lambda d: with_gradients(F.linear, values(d, 5, 3), values(d, 3)),
    "linear_no_features": lambda d: F.linear(values(d, 3, 4, 0), values(d, 5, 0), values(d, 5)),
    "linear_bfloat16": lambda d: F.linear(
        values(d, 2, 256, 256, dtype=torch.bfloat16) / 256,
        values(d, 256, 256, dtype=torch.bfloat16).t(),
    ),
    "loss_dtypes": lambda d: F.mse_loss(values(d, 4, dtype=torch.float16), values(d, 4) / 2),
    "linear_huge_strides": lambda d: F.linear(values(d, 2, 2, 32768)[..., :8], values(d, 4, 8)),
    "replicate_padding_past_the_end": lambda d: F.pad(
        values(d, 1, 2, 3), (-4, 3), mode="replicate"
    ),
}
