"""Rewrite a convolution that MPS refuses as others that it accepts."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from mpsshim.ops import contiguous
from mpsshim.pytorch.gradients import gradients

MAX_OUTPUT_SIDE = 65536


@dataclasses.dataclass
class Convolution:
    """The arguments of `aten::convolution`, with one number a spatial dimension."""

    input: Tensor
    weight: Tensor
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    @classmethod
    def of(cls, named: dict[str, Any]) -> "Convolution":
        """From the named arguments of any convolution op, forward or backward."""
        rank = named["weight"].dim() - 2
        lists = {
            key: (list(named[key]) * rank)[:rank]
            for key in ("stride", "padding", "dilation", "output_padding")
        }
        transposed = named.get("transposed", True)
        return cls(
            named["input"], named["weight"], transposed=transposed, groups=named["groups"], **lists
        )

    def reach(self, d: int) -> int:
        """The extent of the dilated filter along one spatial dimension."""
        return self.dilation[d] * (self.weight.size(d + 2) - 1) + 1

    def output_size(self) -> list[int]:
        channels = self.weight.size(1) * self.groups if self.transposed else self.weight.size(0)
        size = [self.input.size(0), channels]
        for d, n in enumerate(self.input.shape[2 : self.weight.dim()]):
            step, pad = max(self.stride[d], 1), 2 * self.padding[d]
            if self.transposed:
                size.append((n - 1) * step - pad + self.reach(d) + self.output_padding[d])
            else:
                size.append((n + pad - self.reach(d)) // step + 1)
        return size

    def run(self, **changes: Any) -> Tensor:
        c = dataclasses.replace(self, **changes)
        geometry = (c.stride, c.padding, c.dilation, c.transposed, c.output_padding, c.groups)
        # A part of a filter is strided, and MPS misreads a strided weight.
        return torch.convolution(c.input, contiguous.fresh(c.weight), None, *geometry)


def forward(named: dict[str, Any]) -> Tensor:
    unbatched = named["input"].dim() < named["weight"].dim()
    c = Convolution.of({**named, "input": named["input"][None] if unbatched else named["input"]})
    result = _rewritten(c)
    if named["bias"] is not None:
        result = result + named["bias"].view(-1, *[1] * (result.dim() - 2))
    return result[0] if unbatched else result


def backward(named: dict[str, Any]) -> tuple[Tensor | None, ...]:
    c, grad = Convolution.of(named), named["grad_output"]

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        return _rewritten(dataclasses.replace(c, input=x, weight=weight))

    found = (*gradients(convolve, [c.input, c.weight], grad), grad.sum([0, *range(2, grad.dim())]))
    return tuple(
        g if wanted else None for g, wanted in zip(found, named["output_mask"], strict=True)
    )


def _rewritten(c: Convolution) -> Tensor:
    """Split or rewrite a convolution once. The kernel sends any part that is still too large back."""
    if c.transposed:
        return _as_ordinary(c)
    size = c.output_size()
    too_long = [dim for dim, n in enumerate(size) if n > MAX_OUTPUT_SIDE]
    dim = too_long[0] if too_long else max(range(2, len(size)), key=size.__getitem__)
    if dim == 0:
        return torch.cat([c.run(input=half) for half in c.input.chunk(2)])
    if dim == 1 or size[dim] == 1:
        return _split_channels(c)
    middle = size[dim] // 2
    return torch.cat([_tile(c, dim, 0, middle), _tile(c, dim, middle, size[dim])], dim)


def _tile(c: Convolution, dim: int, first: int, end: int) -> Tensor:
    """Outputs `first` to `end` along one spatial dimension."""
    d = dim - 2
    start = first * c.stride[d] - c.padding[d]
    length = (end - first - 1) * c.stride[d] + c.reach(d)
    padding = [0 if other == d else p for other, p in enumerate(c.padding)]
    return c.run(input=_window(c.input, dim, start, length), padding=padding)


def _split_channels(c: Convolution) -> Tensor:
    x, weight = c.input, c.weight
    if c.groups > 1:
        shares = [c.groups // 2, c.groups - c.groups // 2]
        inputs = x.split([n * weight.size(1) for n in shares], 1)
        weights = weight.split([n * weight.size(0) // c.groups for n in shares])
        parts = zip(inputs, weights, shares, strict=True)
        return torch.cat([c.run(input=i, weight=w, groups=n) for i, w, n in parts], 1)
    if weight.size(0) > weight.size(1):
        return torch.cat([c.run(weight=half) for half in weight.chunk(2)], 1)
    if weight.size(1) == 1:
        raise NotImplementedError(f"a filter of size {tuple(weight.shape)} is too large for MPS")
    first, second = (
        c.run(input=i, weight=w) for i, w in zip(x.chunk(2, 1), weight.chunk(2, 1), strict=True)
    )
    return first + second


def _as_ordinary(c: Convolution) -> Tensor:
    """Rewrite a transposed convolution as an ordinary one: flipped filters, spread-out input."""
    x, rank, size = c.input, len(c.stride), c.output_size()
    if any(step > 1 for step in c.stride):
        sides = [(n - 1) * step + 1 for n, step in zip(x.shape[2:], c.stride, strict=True)]
        x = x.new_zeros((*x.shape[:2], *sides))
        spread: Any = (..., *(slice(None, None, step) for step in c.stride))
        x[spread] = c.input
    for d in range(rank):
        x = _window(x, d + 2, c.padding[d] - c.reach(d) + 1, size[d + 2] + c.reach(d) - 1)
    weight = c.weight.unflatten(0, (c.groups, -1)).transpose(1, 2).flatten(0, 1)
    weight, zeros = weight.flip(list(range(2, rank + 2))), [0] * rank
    return c.run(
        input=x,
        weight=weight,
        stride=[1] * rank,
        padding=zeros,
        output_padding=zeros,
        transposed=False,
    )


def _window(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A slice that may reach past either end, where it is zero. `pad` has a bug at rank 5."""
    before = min(max(-start, 0), length)
    first = min(max(start, 0), x.size(dim))
    inside = x.narrow(dim, first, min(length - before, x.size(dim) - first))
    after = length - before - inside.size(dim)
    if not before and not after:
        return inside
    left, right = (x.new_zeros((*x.shape[:dim], n, *x.shape[dim + 1 :])) for n in (before, after))
    return torch.cat([left, inside, right], dim)
