"""A small call for each thing that the simulator assumes of a Mac, to compare with the CPU.

`mpsshim doctor` runs them on the live device, so a Mac can confirm or correct the assumptions.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .faults import FAULTS
from .versions import EARLIEST, LATEST, Version

Case = Callable[[str], Any]  # given a device, it returns tensors


def _values(device: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor of positive, unsorted values that is the same on every device."""
    values = (torch.arange(torch.Size(shape).numel()) * 1.7).sin() + 1.5
    return (
        (values if dtype.is_floating_point or dtype.is_complex else values * 3)
        .view(shape)
        .to(dtype)
        .to(device)
    )


def _with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """The function's result, followed by a gradient for each input."""
    leaves = [t.requires_grad_() for t in inputs]
    result = function(*leaves)
    return [result, *torch.autograd.grad(result.square().sum(), leaves)]


def _grid_sample(device: str) -> list[Tensor]:
    def sample(x: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(x, grid, padding_mode="border", align_corners=False) + F.grid_sample(
            x, grid, mode="bicubic", align_corners=False
        )

    return [sample(_values(device, 1, 2, 4, 4), _values(device, 1, 3, 3, 2) - 1.3)]


def _integer_products(device: str) -> list[Tensor]:
    a = _values(device, 3, 3, dtype=torch.int64)
    return [torch.addmm(a, a, a), a @ a, torch.bmm(a[None], a[None])]


def _transposed_3d(dtype: torch.dtype) -> Case:
    def case(device: str) -> list[Tensor]:
        x, weight = (
            _values(device, 1, 2, 2, 3, 2, dtype=dtype),
            _values(device, 2, 1, 2, 2, 3, dtype=dtype),
        )
        return _with_gradients(lambda x, w: F.conv_transpose3d(x, w, stride=2) / 8, x, weight)

    return case


def _random_fills(device: str) -> list[Tensor]:
    fills = ("normal_", "uniform_", "exponential_", "random_")
    return [getattr(torch.zeros(30, 40, device=device).t(), fill)().any() for fill in fills]


def _attention(device: str) -> Tensor:
    x = _values(device, 84, 3, 3, 64).transpose(1, 2)
    return F.scaled_dot_product_attention(x, x, x)


def _non_blocking(device: str) -> Tensor:
    return torch.stack(
        [torch.full((64,), float(i)).to(device, non_blocking=True) for i in range(6)]
    )


def _scatter_mean(device: str) -> Tensor:
    index = torch.tensor([0, 1, 0], device=device)
    return _values(device, 2).scatter_reduce(0, index, _values(device, 3), "mean")


# Keyed by the name of the fault that each case triggers.
FAULT_CASES: dict[str, Case] = {
    "adaptive_avg_pool": lambda d: _with_gradients(
        lambda x: F.adaptive_avg_pool2d(x, (3, 7)), _values(d, 1, 2, 5, 5)
    ),
    "opposed_max_pool": lambda d: _with_gradients(
        lambda x: F.adaptive_max_pool2d(x, (2, 8)), _values(d, 1, 1, 4, 4)
    ),
    "large_convolution": lambda d: _with_gradients(
        lambda x, w: F.conv1d(x, w, padding=1), _values(d, 1, 1, 70_000), _values(d, 1, 1, 3)
    ),
    "conv_transpose3d": _transposed_3d(torch.float32),
    "conv_transpose3d_half": _transposed_3d(torch.float16),
    "grid_sample": _grid_sample,
    "integer_matmul": _integer_products,
    "integer_linear": lambda d: F.linear(*[_values(d, 3, 3, dtype=torch.int64)] * 2),
    "int64_unary": lambda d: _values(d, 4, dtype=torch.int64).sigmoid(),
    "int64_scan": lambda d: _values(d, 4, dtype=torch.int64).cumsum(0),
    "complex_scan": lambda d: _with_gradients(
        lambda x: torch.complex(x, x).cumsum(0).abs(), _values(d, 4)
    ),
    "scatter_mean": _scatter_mean,
    "gamma_strides": lambda d: _with_gradients(lambda x: x.expand(3, 4).lgamma(), _values(d, 3, 1)),
    "sort_strides": lambda d: list(_values(d, 3, 4).t().sort(0)),
    "activation_strides": lambda d: _with_gradients(lambda x: F.softplus(x.t()), _values(d, 2, 3)),
    "silu_strides": lambda d: _with_gradients(lambda x: F.silu(x.t()), _values(d, 2, 3)),
    "random_fill_strides": _random_fills,
    "bitwise_strides": lambda d: _values(d, 3, 4, dtype=torch.int32).t().bitwise_and_(1),
    "adaptive_max_pool": lambda d: _with_gradients(
        lambda x: F.adaptive_max_pool2d(x, 3), _values(d, 1, 1, 5, 5)
    ),
    "non_blocking": _non_blocking,
    "attention_strides": _attention,
}
# Behaviour outside `faults.py`. Each case comes with the last release of torch in which it fails.
_ALWAYS_FAILS, _NEVER_FAILS = LATEST, EARLIEST
OTHER_CASES: dict[str, tuple[Case, Version]] = {
    "float64": (lambda d: torch.zeros(1, dtype=torch.float64, device=d), _ALWAYS_FAILS),
    "float64_copy_to_cpu": (
        lambda d: torch.zeros(2, dtype=torch.float64).copy_(_values(d, 2)),
        _ALWAYS_FAILS,
    ),
    "float64_copy_from_cpu": (
        lambda d: _values(d, 2).copy_(torch.ones(2, dtype=torch.float64)),
        _NEVER_FAILS,
    ),
    "float64_scalar": (
        lambda d: _values(d, 2) + torch.tensor(1.0, dtype=torch.float64),
        _NEVER_FAILS,
    ),
    "float64_promotion": (
        lambda d: _values(d) + torch.tensor(1.0, dtype=torch.float64),
        _ALWAYS_FAILS,
    ),
    "complex128_move": (
        lambda d: torch.ones(1, dtype=torch.complex128).to(d).new_ones(1, dtype=torch.float32),
        _NEVER_FAILS,
    ),
    "complex128_kernel": (
        lambda d: torch.ones(1, dtype=torch.complex128).to(d).abs(),
        _ALWAYS_FAILS,
    ),
    "float8": (lambda d: torch.ones(1).to(torch.float8_e4m3fn).to(d).float(), _ALWAYS_FAILS),
    "missing_op": (lambda d: torch.special.ndtri(_values(d, 2) / 3), _ALWAYS_FAILS),
    "cpu_generator": (
        lambda d: torch.rand(1, device=d, generator=torch.Generator()) < 2,
        _ALWAYS_FAILS,
    ),
    "cpu_index": (lambda d: _values(d, 3)[torch.tensor([2, 0])], _NEVER_FAILS),
    "mixed_devices": (lambda d: _values(d, 2) + torch.ones(2), _ALWAYS_FAILS),
    "pin_memory": (
        lambda d: torch.tensor(d == "cpu" or torch.ones(2).pin_memory().is_cpu),
        (2, 13),
    ),
}
CASES = {**FAULT_CASES, **{name: case for name, (case, _) in OTHER_CASES.items()}}


def is_assumed_to_fail(name: str, torch_version: Version, macos: Version) -> bool:
    """Whether the case is expected to fail on a Mac with these versions."""
    if name in OTHER_CASES:
        return torch_version <= OTHER_CASES[name][1]
    needs_complex = name == "complex_scan" and macos < (14, 0)
    return needs_complex or any(
        row.name == name and row.exists_in(torch_version, macos) for row in FAULTS
    )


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
