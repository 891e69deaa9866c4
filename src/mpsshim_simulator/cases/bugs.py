"""A call that triggers each fault of `faults/bugs.py`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .inputs import Case, values, with_gradients


def _random_fills(device: str) -> list[Tensor]:
    fills = ("normal_", "uniform_", "exponential_", "random_")
    return [getattr(torch.zeros(30, 40, device=device).t(), fill)().any() for fill in fills]


def _attention(device: str) -> Tensor:
    x = values(device, 84, 3, 3, 64).transpose(1, 2)
    return F.scaled_dot_product_attention(x, x, x)


def _non_blocking(device: str) -> Tensor:
    return torch.stack(
        [torch.full((64,), float(i)).to(device, non_blocking=True) for i in range(6)]
    )


# Keyed by the name of the fault that each case triggers.
BUG_CASES: dict[str, Case] = {
    "gamma_strides": lambda d: with_gradients(lambda x: x.expand(3, 4).lgamma(), values(d, 3, 1)),
    "sort_strides": lambda d: list(values(d, 3, 4).t().sort(0)),
    "activation_strides": lambda d: with_gradients(lambda x: F.softplus(x.t()), values(d, 2, 3)),
    "silu_strides": lambda d: with_gradients(lambda x: F.silu(x.t()), values(d, 2, 3)),
    "random_fill_strides": _random_fills,
    "bitwise_strides": lambda d: values(d, 3, 4, dtype=torch.int32).t().bitwise_and_(1),
    "adaptive_max_pool": lambda d: with_gradients(
        lambda x: F.adaptive_max_pool2d(x, 3), values(d, 1, 1, 5, 5)
    ),
    "non_blocking": _non_blocking,
    "attention_strides": _attention,
}
