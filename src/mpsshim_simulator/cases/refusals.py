"""A call that triggers each fault of `faults/refusals.py`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .inputs import Case, values, with_gradients


def _grid_sample(device: str) -> list[Tensor]:
    def sample(x: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(x, grid, padding_mode="border", align_corners=False) + F.grid_sample(
            x, grid, mode="bicubic", align_corners=False
        )

    return [sample(values(device, 1, 2, 4, 4), values(device, 1, 3, 3, 2) - 1.3)]


def _integer_products(device: str) -> list[Tensor]:
    a = values(device, 3, 3, dtype=torch.int64)
    return [torch.addmm(a, a, a), a @ a, torch.bmm(a[None], a[None])]


def _transposed_3d(dtype: torch.dtype) -> Case:
    def case(device: str) -> list[Tensor]:
        x, weight = (
            values(device, 1, 2, 2, 3, 2, dtype=dtype),
            values(device, 2, 1, 2, 2, 3, dtype=dtype),
        )
        return with_gradients(lambda x, w: F.conv_transpose3d(x, w, stride=2) / 8, x, weight)

    return case


def _scatter_mean(device: str) -> Tensor:
    index = torch.tensor([0, 1, 0], device=device)
    return values(device, 2).scatter_reduce(0, index, values(device, 3), "mean")


# Keyed by the name of the fault that each case triggers.
REFUSAL_CASES: dict[str, Case] = {
    "adaptive_avg_pool": lambda d: with_gradients(
        lambda x: F.adaptive_avg_pool2d(x, (3, 7)), values(d, 1, 2, 5, 5)
    ),
    "opposed_max_pool": lambda d: with_gradients(
        lambda x: F.adaptive_max_pool2d(x, (2, 8)), values(d, 1, 1, 4, 4)
    ),
    "large_convolution": lambda d: with_gradients(
        lambda x, w: F.conv1d(x, w, padding=1), values(d, 1, 1, 70_000), values(d, 1, 1, 3)
    ),
    "conv_transpose3d": _transposed_3d(torch.float32),
    "conv_transpose3d_half": _transposed_3d(torch.float16),
    "grid_sample": _grid_sample,
    "integer_matmul": _integer_products,
    "integer_linear": lambda d: F.linear(*[values(d, 3, 3, dtype=torch.int64)] * 2),
    "int64_unary": lambda d: values(d, 4, dtype=torch.int64).sigmoid(),
    "int64_scan": lambda d: values(d, 4, dtype=torch.int64).cumsum(0),
    "complex_scan": lambda d: with_gradients(
        lambda x: torch.complex(x, x).cumsum(0).abs(), values(d, 4)
    ),
    "scatter_mean": _scatter_mean,
}
