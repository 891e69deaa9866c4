"""Decompositions of activations, losses and resizing; `decompositions.py` has the rules."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MOST_ELEMENTS = 2**26  # of an intermediate result
_NO_REDUCTION, _MEAN = 0, 1


def rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Tensor:
    if not x.is_floating_point() or noise.shape != x.shape or not lower <= upper:
        raise ValueError
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    slopes = x.new_empty(x.shape).uniform_(lower, upper, generator=generator)
    return x * noise.copy_(torch.where(x <= 0, slopes, 1))


def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    """The loss, with no gradient for a class exactly on the margin, unlike torch's decomposition."""
    if x.dim() > 2 or target.dim() > 1 or not (x.numel() and x.is_floating_point()):
        raise ValueError
    scores, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    if p not in (1, 2) or len(labels) != len(scores) or labels.dtype is not torch.int64:
        raise ValueError
    if weight is not None and (weight.shape != scores.shape[1:] or weight.dtype is not x.dtype):
        raise ValueError
    margins = margin - scores.gather(1, labels) + scores
    is_other = torch.arange(scores.size(1), device=x.device) != labels
    violations = margins.masked_fill(~((margins > 0) & is_other), 0)
    losses: Tensor = (violations if p == 1 else violations * violations).mean(1)
    if weight is not None:
        losses = losses * weight[labels[:, 0]]
    if reduction == _NO_REDUCTION:
        return losses.view(target.shape)
    return losses.mean() if reduction == _MEAN else losses.sum()


def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """The loss and the targets' mask. torch's decomposition is wrong with no target or end mark."""
    violations, _, is_target = _violations(x, target)
    losses = violations.sum((1, 2)) / violations.size(2)
    if reduction == _NO_REDUCTION:
        loss = losses.view(x.shape[:-1])
    else:
        loss = losses.mean() if reduction == _MEAN else losses.sum()
    return loss, is_target.to(x.dtype).view(target.shape)


def multilabel_margin_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    violations, labels, _ = _violations(x, target)
    pairs = (violations > 0).float()
    pushes = pairs.sum(1).scatter_add(1, labels, -pairs.sum(2))
    weights = grad.reshape(-1, 1) if reduction == _NO_REDUCTION else grad.reshape(())
    return (pushes / (x.numel() if reduction == _MEAN else pairs.size(2)) * weights).view(x.shape)


def _violations(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """How far each other class is inside each target's margin; the targets; and their mask."""
    classes = x.size(-1) if x.dim() else 1
    if x.dtype is not torch.float32 or target.dtype is not torch.int64 or target.shape != x.shape:
        raise ValueError
    if x.dim() > 2 or not 0 < x.numel() * classes <= _MOST_ELEMENTS:
        raise ValueError
    scores, labels = x.reshape(-1, classes), target.reshape(-1, classes)
    is_listed = (labels < 0).int().cumsum(1, dtype=torch.int32) == 0  # -1 ends a sample's list
    labels = labels.masked_fill(~is_listed, 0)
    is_target = scores.new_zeros(scores.shape).scatter_add(1, labels, is_listed.float()) > 0
    margins = 1 - scores.gather(1, labels).unsqueeze(2) + scores.unsqueeze(1)
    counts = (margins > 0) & is_listed.unsqueeze(2) & ~is_target.unsqueeze(1)
    return margins.masked_fill(~counts, 0), labels, is_target


def antialiased_backward(forward_name: str) -> Callable[..., Tensor]:
    """The backward of a resize, from the matrices that its forward op gives for the identity."""

    def backward(
        grad: Tensor,
        size: list[int],
        input_size: list[int],
        align_corners: bool,
        scale_h: float | None = None,
        scale_w: float | None = None,
    ) -> Tensor:
        forward = getattr(torch.ops.aten, forward_name).default
        if not grad.is_floating_point() or list(grad.shape) != [*input_size[:2], *size]:
            raise ValueError
        if max(*input_size[2:], *size) ** 2 > _MOST_ELEMENTS:
            raise ValueError
        sides = zip(input_size[2:], size, (scale_h, scale_w), strict=True)
        if any(n == out and scale not in (None, 1) for n, out, scale in sides):
            raise ValueError  # the forward op skips such a side, and the CPU's backward does not

        def weights(n: int, out: int, scale: float | None) -> Tensor:
            identity = torch.eye(n, dtype=torch.float32, device=grad.device)[None, None]
            matrix: Tensor = forward(identity, [n, out], align_corners, None, scale)[0, 0]
            return matrix

        rows, columns = map(weights, input_size[2:], size, (scale_h, scale_w))
        # The matrices' zeros must not spread an infinity or a NaN beyond its own window.
        is_bad = ~grad.isfinite()
        is_reached = (rows != 0).float() @ is_bad.float() @ (columns != 0).float().mT > 0
        result = rows @ grad.float().masked_fill(is_bad, 0) @ columns.mT
        return result.masked_fill(is_reached, math.nan).to(grad.dtype)

    return backward
