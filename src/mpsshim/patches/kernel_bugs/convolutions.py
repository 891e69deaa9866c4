"""Convolutions that are wrong for some weights, filters or batches."""

import math
from typing import Any

import torch
from torch import Tensor

from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs import remedies
from mpsshim.patches.kernel_bugs.remedies import GITHUB

_LARGE_FILTER = 256
_LARGE_BATCH = 65536


def _with_contiguous_weight(call: Call) -> Any:
    weight = call.named["weight"]
    results = remedies.again(call, weight=weight.contiguous())
    return remedies.with_first(results, remedies.formatted_like(call.named["input"], weight))


def _has_large_filter(call: Call) -> bool:
    sides = call.named["weight"].shape[2:]
    return len(sides) in (1, 2) and max(sides) >= _LARGE_FILTER and not call.named["transposed"]


def _has_large_batch(input: Tensor, weight: Tensor, *rest: Any, **named: Any) -> bool:
    size = input.size(0)
    return type(size) is int and size >= _LARGE_BATCH


def _trains_on_a_batch(call: Call) -> bool:
    x, weight = call.named["input"], call.named["weight"]
    return x.dim() == weight.dim() < 5 and remedies.needs_gradient(weight)


def _in_smaller_batches(call: Call) -> Tensor:
    x = call.named["input"]
    parts = x.chunk(math.ceil(x.size(0) / (_LARGE_BATCH - 1)))
    return torch.cat([remedies.again(call, input=part) for part in parts])


def _is_plain_3d(call: Call) -> bool:
    x, weight = call.named["input"], call.named["weight"]
    has_floats = x.numel() > 0 and x.is_floating_point()
    return x.dim() == weight.dim() == 5 and has_floats and not call.named["transposed"]


def _by_planes(call: Call) -> Tensor:
    """Add up a 2-D convolution for each plane of the filter."""
    x, weight, bias = (call.named[name] for name in ("input", "weight", "bias"))
    stride, padding, dilation = (
        (list(call.named[name]) * 3)[:3] for name in ("stride", "padding", "dilation")
    )
    border = x.new_zeros(*x.shape[:2], padding[0], *x.shape[3:])
    planes = torch.cat([border, x, border], 2).transpose(1, 2)
    starts = planes.size(1) - dilation[0] * (weight.size(2) - 1)
    if starts < 1:
        raise RuntimeError("Kernel size can't be greater than actual input size")
    geometry = (stride[1:], padding[1:], dilation[1:], call.named["groups"])

    def term(index: int) -> Tensor:
        first = index * dilation[0]
        batch = planes[:, first : first + starts : stride[0]].flatten(0, 1).contiguous()
        plane = weight[:, :, index].contiguous()
        return torch.conv2d(batch, plane, None if index else bias, *geometry).float()

    total = sum(map(term, range(1, weight.size(2))), term(0)).to(x.dtype)
    result = total.unflatten(0, (x.size(0), -1)).transpose(1, 2).contiguous()
    return remedies.formatted_like(x, weight)(result)


ROWS = (
    Workaround(
        "convolution_weight_strides",
        "convolution is wrong for a non-contiguous weight",
        f"{GITHUB}/issues/192212",
        ops="_convolution convolution_backward",
        when=lambda call: not call.named["weight"].is_contiguous(),
        remedy=_with_contiguous_weight,
        torch=">=2.5,<2.14",
        macos_from=(15, 0),
    ),
    Workaround(
        "large_filter",
        "convolution is wrong for a filter side of 256 or more",
        f"{GITHUB}/pull/188359",
        ops="_convolution",
        when=_has_large_filter,
        torch="<2.14",
    ),
    Workaround(
        "conv3d",
        "3-D convolution is wrong",
        f"{GITHUB}/issues/197114",
        ops="_convolution",
        when=_is_plain_3d,
        remedy=_by_planes,
        torch=">=2.14",
        macos_from=(26, 0),
        macos_below=(26, 3),
    ),
    Workaround(
        "convolution_batch",
        "convolution's weight gradient is wrong for a batch of 65536 or more",
        f"{GITHUB}/issues/96225",
        functions="convolution conv1d conv2d conv_transpose1d conv_transpose2d",
        precheck=_has_large_batch,
        when=_trains_on_a_batch,
        remedy=_in_smaller_batches,
    ),
)
