"""What the cases are built from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Case = Callable[[str], Any]  # given a device, it returns tensors


def values(device: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor of positive, unsorted values that is the same on every device."""
    wave = (torch.arange(torch.Size(shape).numel()) * 1.7).sin() + 1.5
    return (
        (wave if dtype.is_floating_point or dtype.is_complex else wave * 3)
        .view(shape)
        .to(dtype)
        .to(device)
    )


def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """The function's result, followed by a gradient for each input."""
    leaves = [t.requires_grad_() for t in inputs]
    result = function(*leaves)
    return [result, *torch.autograd.grad(result.square().sum(), leaves)]
