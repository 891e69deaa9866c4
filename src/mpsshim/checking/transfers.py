"""Move values to and from the device as flat memory, and do the indexing on the CPU.

A copy that follows strides or an offset is a kernel like any other, and may be the faulty one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mpsshim.pytorch.operands import MPS

_MOST_GAPS = 2**22


def download(t: Tensor) -> Tensor:
    """A tensor's values on the CPU."""
    t = t.detach()
    memory = _memory_of(t) if t.is_mps else None
    return t.cpu() if memory is None else _view(memory.cpu(), t, int(memory.storage_offset()))


def upload(t: Tensor) -> Tensor:
    """A CPU tensor on the device, with its dimensions in the same order."""
    return write(torch.empty_like(t, device=MPS), t)


def write(target: Tensor, values: Tensor) -> Tensor:
    """Store CPU values in a tensor of their shape."""
    memory = _memory_of(target.detach()) if target.is_mps else None
    if memory is None:
        unexpanded(target).copy_(unexpanded(values, target).contiguous())
        return target
    changed = memory.cpu()
    unexpanded(_view(changed, target, int(memory.storage_offset()))).copy_(
        unexpanded(values, target)
    )
    memory.copy_(changed)
    return target


def unexpanded(t: Tensor, like: Tensor | None = None) -> Tensor:
    """The part of a tensor that is not repeated by a stride of zero, its own or else `like`'s."""
    strides = (t if like is None else like).stride()
    return t[tuple(slice(None if stride else 1) for stride in strides)]


def span(size: Sequence[int], stride: Sequence[int]) -> int:
    """The number of elements from a view's first to its last, gaps included."""
    return 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True)) if all(size) else 0


def is_worth_copying(elements: int, t: Tensor) -> bool:
    """Whether so much memory may be copied for the sake of `t`, which may be a data set's slice."""
    return elements <= 4 * t.numel() + _MOST_GAPS


def _memory_of(t: Tensor) -> Tensor | None:
    """A flat view that holds the tensor, from the start of its storage unless that is far."""
    end = int(t.storage_offset()) + span(t.shape, t.stride())
    starts = (0, int(t.storage_offset())) if t.numel() else ()
    start = next((start for start in starts if is_worth_copying(end - start, t)), None)
    return None if start is None else t.as_strided((end - start,), (1,), start)


def _view(memory: Tensor, like: Tensor, start: int) -> Tensor:
    return memory.as_strided(like.shape, like.stride(), like.storage_offset() - start)
