"""A small call for each thing that the simulator assumes of a Mac, to compare with the CPU.

`mpsshim doctor` runs them on the live device, so a Mac can confirm or correct the assumptions.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .faults import FAULTS, Macos

Case = Callable[[str], Any]  # given a device, it returns tensors


def _ramp(device: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Distinct positive values in no order."""
    values = (torch.arange(torch.Size(shape).numel()) * 1.7).sin() + 1.5
    return (
        (values if dtype.is_floating_point or dtype.is_complex else values * 3)
        .view(shape)
        .to(dtype)
        .to(device)
    )


def _with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    leaves = [t.requires_grad_() for t in inputs]
    result = function(*leaves)
    return [result, *torch.autograd.grad(result.square().sum(), leaves)]


def _grid_sample(device: str) -> list[Tensor]:
    def sample(x: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(x, grid, padding_mode="border", align_corners=False) + F.grid_sample(
            x, grid, mode="bicubic", align_corners=False
        )

    return [sample(_ramp(device, 1, 2, 4, 4), _ramp(device, 1, 3, 3, 2) - 1.3)]


def _integer_products(device: str) -> list[Tensor]:
    a = _ramp(device, 3, 3, dtype=torch.int64)
    return [torch.addmm(a, a, a), a @ a, torch.bmm(a[None], a[None])]


def _transposed_3d(dtype: torch.dtype) -> Case:
    def case(device: str) -> list[Tensor]:
        x, weight = (
            _ramp(device, 1, 2, 2, 3, 2, dtype=dtype),
            _ramp(device, 2, 1, 2, 2, 3, dtype=dtype),
        )
        return _with_gradients(lambda x, w: F.conv_transpose3d(x, w, stride=2) / 8, x, weight)

    return case


def _filled(device: str) -> list[Tensor]:
    fills = ("normal_", "uniform_", "exponential_", "random_")
    return [getattr(torch.zeros(30, 40, device=device).t(), fill)().any() for fill in fills]


def _attention(device: str) -> Tensor:
    x = _ramp(device, 84, 3, 3, 64).transpose(1, 2)
    return F.scaled_dot_product_attention(x, x, x)


def _non_blocking(device: str) -> Tensor:
    return torch.stack(
        [torch.full((64,), float(i)).to(device, non_blocking=True) for i in range(6)]
    )


def _scatter_mean(device: str) -> Tensor:
    index = torch.tensor([0, 1, 0], device=device)
    return _ramp(device, 2).scatter_reduce(0, index, _ramp(device, 3), "mean")


# By the name of the fault that each one meets.
FAULT_CASES: dict[str, Case] = {
    "adaptive_avg_pool": lambda d: _with_gradients(
        lambda x: F.adaptive_avg_pool2d(x, (3, 7)), _ramp(d, 1, 2, 5, 5)
    ),
    "opposed_max_pool": lambda d: _with_gradients(
        lambda x: F.adaptive_max_pool2d(x, (2, 8)), _ramp(d, 1, 1, 4, 4)
    ),
    "large_convolution": lambda d: _with_gradients(
        lambda x, w: F.conv1d(x, w, padding=1), _ramp(d, 1, 1, 70_000), _ramp(d, 1, 1, 3)
    ),
    "conv_transpose3d": _transposed_3d(torch.float32),
    "conv_transpose3d_half": _transposed_3d(torch.float16),
    "grid_sample": _grid_sample,
    "integer_matmul": _integer_products,
    "integer_linear": lambda d: F.linear(*[_ramp(d, 3, 3, dtype=torch.int64)] * 2),
    "int64_unary": lambda d: _ramp(d, 4, dtype=torch.int64).sigmoid(),
    "int64_scan": lambda d: _ramp(d, 4, dtype=torch.int64).cumsum(0),
    "complex_scan": lambda d: _with_gradients(
        lambda x: torch.complex(x, x).cumsum(0).abs(), _ramp(d, 4)
    ),
    "scatter_mean": _scatter_mean,
    "gamma_strides": lambda d: _with_gradients(lambda x: x.expand(3, 4).lgamma(), _ramp(d, 3, 1)),
    "sort_strides": lambda d: list(_ramp(d, 3, 4).t().sort(0)),
    "activation_strides": lambda d: _with_gradients(lambda x: F.softplus(x.t()), _ramp(d, 2, 3)),
    "silu_strides": lambda d: _with_gradients(lambda x: F.silu(x.t()), _ramp(d, 2, 3)),
    "random_fill_strides": _filled,
    "bitwise_strides": lambda d: _ramp(d, 3, 4, dtype=torch.int32).t().bitwise_and_(1),
    "adaptive_max_pool": lambda d: _with_gradients(
        lambda x: F.adaptive_max_pool2d(x, 3), _ramp(d, 1, 1, 5, 5)
    ),
    "non_blocking": _non_blocking,
    "attention_strides": _attention,
}
# Each with the last minor release of torch in which it fails.
OTHER_CASES: dict[str, tuple[Case, int]] = {
    "float64": (lambda d: torch.zeros(1, dtype=torch.float64, device=d), 99),
    "float64_copy_to_cpu": (lambda d: torch.zeros(2, dtype=torch.float64).copy_(_ramp(d, 2)), 99),
    "float64_copy_from_cpu": (lambda d: _ramp(d, 2).copy_(torch.ones(2, dtype=torch.float64)), 0),
    "float64_scalar": (lambda d: _ramp(d, 2) + torch.tensor(1.0, dtype=torch.float64), 0),
    "float64_promotion": (lambda d: _ramp(d) + torch.tensor(1.0, dtype=torch.float64), 99),
    "complex128_move": (
        lambda d: torch.ones(1, dtype=torch.complex128).to(d).new_ones(1, dtype=torch.float32),
        0,
    ),
    "complex128_kernel": (lambda d: torch.ones(1, dtype=torch.complex128).to(d).abs(), 99),
    "float8": (lambda d: torch.ones(1).to(torch.float8_e4m3fn).to(d).float(), 99),
    "missing_op": (lambda d: torch.special.ndtri(_ramp(d, 2) / 3), 99),
    "cpu_generator": (lambda d: torch.rand(1, device=d, generator=torch.Generator()) < 2, 99),
    "cpu_index": (lambda d: _ramp(d, 3)[torch.tensor([2, 0])], 0),
    "mixed_devices": (lambda d: _ramp(d, 2) + torch.ones(2), 99),
    "pin_memory": (lambda d: torch.tensor(d == "cpu" or torch.ones(2).pin_memory().is_cpu), 13),
}
CASES = {**FAULT_CASES, **{name: case for name, (case, _) in OTHER_CASES.items()}}


def is_assumed_to_fail(name: str, minor: int, macos: Macos) -> bool:
    if name in OTHER_CASES:
        return minor <= OTHER_CASES[name][1]
    needs_complex = name == "complex_scan" and macos < (14, 0)
    return needs_complex or any(row.name == name and row.exists_in(minor, macos) for row in FAULTS)


def failure(name: str) -> str | None:
    """How the case goes wrong on `mps`; None if it gives the CPU's values."""
    expected = CASES[name]("cpu")
    try:
        actual = CASES[name]("mps")
        tolerance = 2e-2 if name.endswith("half") else 1e-3
        torch.testing.assert_close(
            actual, expected, check_device=False, check_dtype=False, rtol=tolerance, atol=tolerance
        )
    except AssertionError:
        return "wrong values"
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
    return None
