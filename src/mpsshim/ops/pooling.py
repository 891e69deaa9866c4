"""Adaptive average pooling for any sizes, from ops that MPS has."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mpsshim.pytorch.gradients import gradients


def sides(named: dict[str, Any]) -> list[tuple[int, int]]:
    """Input and output height, then width, from the arguments of a 2-D pool or its backward."""
    out = named["output_size"] if "output_size" in named else named["grad_output"].shape[-2:]
    return list(zip(named["self"].shape[-2:], out, strict=False))


def adaptive_average(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Pools the last `len(sizes)` dimensions, one after another."""
    result = x.float() if x.element_size() < 4 else x
    for dim, out in zip(range(-len(sizes), 0), sizes, strict=True):
        n, result = x.size(dim), result.movedim(dim, -1)
        cells = torch.arange(out, device=x.device).unsqueeze(1)
        starts, ends = cells * n // out, ((cells + 1) * n + out - 1) // out
        index = starts + torch.arange(n // out + 2, device=x.device)
        windows = result.index_select(-1, index.clamp(max=n - 1).flatten()).unflatten(
            -1, index.shape
        )
        sums = windows.masked_fill(index >= ends, 0).sum(-1)
        result = (sums / (ends - starts).squeeze(1).to(sums.dtype)).movedim(-1, dim)
    return result.to(x.dtype).contiguous()


def adaptive_average_backward(grad: Tensor, x: Tensor, dims: int) -> Tensor:
    return gradients(lambda t: adaptive_average(t, grad.shape[-dims:]), [x], grad)[0]
