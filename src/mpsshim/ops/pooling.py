"""Adaptive and fractional pooling for any sizes, from ops that MPS has."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mpsshim.pytorch.gradients import gradients

_MOST_GATHERED = 2**26  # elements of all the windows together, each with an int64 index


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
        result = (sums / (ends - starts).squeeze(1).float()).movedim(-1, dim)
    return result.to(x.dtype).contiguous()


def adaptive_average_backward(grad: Tensor, x: Tensor, dims: int) -> Tensor:
    return gradients(lambda t: adaptive_average(t, grad.shape[-dims:]), [x], grad)[0]


def adaptive_max_3d(x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    if x.dim() not in (4, 5) or len(sizes) != 3:
        raise ValueError
    windows = []
    for n, out in zip(x.shape[-3:], sizes, strict=True):
        width = max(-(-(cell + 1) * n // out) - cell * n // out for cell in range(out))
        cells = torch.arange(out, device=x.device).unsqueeze(1)
        starts, lasts = cells * n // out, ((cells + 1) * n - 1) // out
        windows.append(torch.minimum(starts + torch.arange(width, device=x.device), lasts)[None])
    return _max_of_windows(x, windows)


def fractional_max(
    x: Tensor, kernel: Sequence[int], sizes: Sequence[int], samples: Tensor, *, dims: int
) -> tuple[Tensor, Tensor]:
    """Pool over random windows, whose starts are computed in float32, as in the CPU's kernel."""
    planes = x.shape[:-dims] if x.dim() == dims + 2 else (1, x.size(0))
    if x.dim() - dims not in (1, 2) or samples.shape != (*planes, dims):
        raise ValueError
    if not x.dtype is samples.dtype is torch.float32:
        raise TypeError
    by_side = samples.flatten(0, 1).split(1, 1)
    in_order = by_side[::-1] if dims == 2 else by_side  # in 2-D the width's sample comes first
    windows = []
    for n, width, out, sample in zip(x.shape[-dims:], kernel, sizes, in_order, strict=True):
        if min(width, out) < 1 or out + width - 1 > n - (dims == 3):
            raise ValueError
        step = (n - width) / max(out - 1, 1)
        cells = torch.arange(out, device=x.device)
        starts = ((cells + sample) * step).long() - (sample * step).long()
        starts = starts.masked_fill(cells == out - 1, n - width)
        windows.append(starts.unsqueeze(2) + torch.arange(width, device=x.device))
    return _max_of_windows(x, windows)


def unpool(grad: Tensor, x: Tensor, indices: Tensor, dims: int) -> Tensor:
    """The backward of any max pool: each gradient is added where its maximum was."""
    if grad.shape != indices.shape or grad.shape[:-dims] != x.shape[:-dims]:
        raise ValueError
    planes = math.prod(x.shape[:-dims])
    sums = grad.new_zeros((planes, math.prod(x.shape[-dims:])), dtype=torch.float32)
    sums.scatter_add_(1, indices.reshape(planes, -1), grad.reshape(planes, -1).float())
    return sums.view(x.shape).to(grad.dtype)


def _max_of_windows(x: Tensor, windows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The maxima and their flat indices. As on the CPU, the first maximum wins, or the last NaN.

    For each pooled side, `windows` has positions of shape (planes or 1, outputs, window).
    """
    pooled, planes = x.shape[-len(windows) :], math.prod(x.shape[: -len(windows)])
    if not x.is_floating_point() or not x.numel():
        raise ValueError
    if planes * math.prod(w.size(1) * w.size(2) for w in windows) > _MOST_GATHERED:
        raise ValueError
    index = windows[0]
    for n, window in zip(pooled[1:], windows[1:], strict=True):
        index = index[:, :, None, :, None] * n + window[:, None, :, None, :]
        index = index.flatten(3).flatten(1, 2)
    flat, index = x.reshape(planes, -1), index.expand(planes, -1, -1)
    values = flat.gather(1, index.flatten(1)).view(index.shape)
    first_maximum = index.masked_fill(values != values.amax(2, keepdim=True), flat.size(1)).amin(2)
    last_nan = index.masked_fill(~values.isnan(), -1).amax(2)
    chosen = torch.where(last_nan < 0, first_maximum, last_nan)
    shape = (*x.shape[: -len(windows)], *(w.size(1) for w in windows))
    return flat.gather(1, chosen).view(shape), chosen.view(shape)
