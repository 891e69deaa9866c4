"""A call that triggers each fault of `faults/refusals.py`."""

from collections.abc import Callable
from typing import Any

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


def _integers(device: str, *shape: int) -> Tensor:
    return values(device, *shape, dtype=torch.int64)


def _index(device: str) -> Tensor:
    return torch.tensor([0, 1, 0], device=device)


def _integer_batch_products(device: str) -> list[Tensor]:
    a = _integers(device, 2, 3, 3)
    return [torch.addbmm(a[0], a, a), torch.baddbmm(a, a, a)]


def _integer_scatters(device: str) -> list[Tensor]:
    source, every_other = _integers(device, 3), _integers(device, 4)[::2]
    return [every_other.scatter_reduce(0, _index(device), source, how) for how in ("prod", "amax")]


def _projected_lstm(device: str) -> list[Tensor]:
    def run(x: Tensor, *weights: Tensor) -> Tensor:
        hidden = (x.new_zeros(1, 2, 2), x.new_zeros(1, 2, 3))
        return torch.lstm(x, hidden, weights, False, 1, 0.0, True, False, False)[0]

    shapes = ((4, 2, 5), (12, 5), (12, 2), (2, 3))
    return with_gradients(run, *(values(device, *shape) - 1.5 for shape in shapes))


def _of_complex_matrix(function: Callable[[Tensor], Any]) -> Case:
    """A case that gives the function a Hermitian, positive-definite matrix."""

    def case(device: str) -> Any:
        a = torch.complex(values("cpu", 3, 3), values("cpu", 3, 3).t()) / 3
        return function((a @ a.mH + torch.eye(3)).to(device))

    return case


def _complex_shaders(a: Tensor) -> list[Tensor]:
    return [a.renorm(2, 0, 1), F.fold(a[None], (3, 3), (1, 3)), F.silu(a)]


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
    "isin_dtypes": lambda d: torch.isin(values(d, 3).round(), _integers(d, 2)),
    "int64_unary": lambda d: values(d, 4, dtype=torch.int64).sigmoid(),
    "int64_scan": lambda d: values(d, 4, dtype=torch.int64).cumsum(0),
    "complex_scan": lambda d: with_gradients(
        lambda x: torch.complex(x, x).cumsum(0).abs(), values(d, 4)
    ),
    "scatter_mean": _scatter_mean,
    "integer_addr": lambda d: torch.addr(_integers(d, 2, 3), _integers(d, 2), _integers(d, 3)),
    "integer_addbmm": _integer_batch_products,
    "integer_convolution": lambda d: F.conv1d(_integers(d, 1, 2, 5), _integers(d, 1, 2, 3)),
    "int64_dot": lambda d: _integers(d, 3).dot(_integers(d, 3)),
    "int64_index_add": lambda d: _integers(d, 2).index_add_(0, _index(d), _integers(d, 3)),
    "int64_index_reduce": lambda d: _integers(d, 2).index_reduce_(
        0, _index(d), _integers(d, 3), "prod"
    ),
    "integer_scatter": _integer_scatters,
    "old_macos_scatter": lambda d: _integers(d, 2).scatter_reduce(
        0, _index(d), _integers(d, 3), "amin"
    ),
    "nearest_grid_sample_3d": lambda d: F.grid_sample(
        values(d, 1, 1, 2, 3, 4), values(d, 1, 1, 2, 2, 3) - 1.6, "nearest", align_corners=False
    ),
    "lstm_projection": _projected_lstm,
    "uint8_resize": lambda d: F.interpolate(
        values(d, 1, 1, 4, 4, dtype=torch.uint8), size=2, mode="bilinear", antialias=True
    ),
    "complex_lu": _of_complex_matrix(lambda a: [torch.linalg.det(a), *torch.linalg.lu(a)]),
    "complex_solve": _of_complex_matrix(lambda a: torch.linalg.solve(a, a[0])),
    "complex_inverse": _of_complex_matrix(lambda a: [a.inverse(), a.cholesky_inverse()]),
    "complex_triangular": _of_complex_matrix(
        lambda a: torch.linalg.solve_triangular(a, a, upper=True)
    ),
    "complex_qr": _of_complex_matrix(lambda a: torch.matmul(*torch.linalg.qr(a))),
    "complex_factor": _of_complex_matrix(lambda a: torch.addmm(a, a, a, alpha=1j)),
    "complex_shaders": _of_complex_matrix(_complex_shaders),
    "complex_scatter": _of_complex_matrix(
        lambda a: [
            a[0].scatter_add(0, _index(a.device.type), a[1]),
            a[0].gather(0, _index(a.device.type)),
        ]
    ),
    "float64_comparison": lambda d: values(d) < torch.tensor(2.0, dtype=torch.float64),
    "complex_cholesky": _of_complex_matrix(torch.linalg.cholesky),
    "complex_power": _of_complex_matrix(lambda a: a**a),
    "complex_variance": _of_complex_matrix(lambda a: [a.var(0), *torch.std_mean(a)]),
}
