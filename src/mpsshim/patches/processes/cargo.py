"""Copy the memory of one message's tensors to bytes, and back.

Each storage becomes one block, which holds only the ranges that the message's tensors reach. So
views of one storage arrive as views of one storage, and a small view of a large tensor stays small.
Bytes, unlike shared memory, need no sender that is still running, and leak nothing if never read.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mpsshim.base import locks
from mpsshim.patching import facts
from mpsshim.pytorch import internals
from mpsshim.pytorch.operands import CPU, MPS

_ALIGNMENT = 16  # gaps are left out in multiples of the largest element's size

lock = locks.new_lock()  # a pool sends in one thread and receives in another; MPS bears only one


class View(NamedTuple):
    """Where one tensor lies in a block."""

    slot: int  # its place among the message's tensors
    dtype: torch.dtype
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]


class Block(NamedTuple):
    data: bytearray
    is_hosted: bool
    views: list[View]


class Item(NamedTuple):
    slot: int
    tensor: Tensor
    is_hosted: bool


def pack(items: list[Item]) -> list[Block]:
    with lock, internals.without_torch_function():
        by_storage: dict[torch.UntypedStorage, list[Item]] = {}
        for item in items:
            values = item.tensor.detach().resolve_conj().resolve_neg()
            by_storage.setdefault(values.untyped_storage(), []).append(item._replace(tensor=values))
        return [_block(group) for group in by_storage.values()]


def unpack(blocks: list[Block]) -> dict[int, Tensor]:
    """Rebuild the plain tensors, by slot. Those that cannot be on the real device are on the CPU."""
    found = {}
    with lock, internals.without_torch_function():
        for block in blocks:
            device = CPU if block.is_hosted or facts.FORKED_WITH_DEVICE.holds else MPS
            memory = torch.empty(len(block.data), dtype=torch.uint8, device=device)
            if block.data:
                memory.copy_(torch.frombuffer(block.data, dtype=torch.uint8))
            for slot, dtype, *layout in block.views:
                empty = torch.empty(0, dtype=dtype, device=device)
                found[slot] = empty.set_(memory.untyped_storage(), *layout)
    return found


def _block(items: list[Item]) -> Block:
    first = items[0].tensor
    if len(items) == 1 and first.nbytes < len(_reach(first)):  # as a column of a matrix does
        items = [items[0]._replace(tensor=first.contiguous())]
    memory = first.new_empty(0, dtype=torch.uint8).set_(items[0].tensor.untyped_storage())
    ranges: list[range] = []
    views, left_out = [], 0
    for slot, t, _ in sorted(items, key=lambda item: _reach(item.tensor).start):
        offset = 0
        if reach := _reach(t):
            end = ranges[-1].stop if ranges else 0
            gap = max(reach.start - end, 0) // _ALIGNMENT * _ALIGNMENT
            start = ranges.pop().start if ranges and not gap else end + gap
            ranges.append(range(start, max(end, reach.stop)))
            left_out += gap
            offset = (reach.start - left_out) // t.element_size()
        views.append(View(slot, t.dtype, offset, tuple(t.shape), t.stride()))
    data = bytearray(sum(map(len, ranges)))
    if data:
        pieces = [memory[piece.start : piece.stop] for piece in ranges]
        joined = pieces[0] if len(pieces) == 1 else torch.cat(pieces)  # one wait for the GPU
        torch.frombuffer(data, dtype=torch.uint8).copy_(joined)
    return Block(data, items[0].is_hosted, views)


def _reach(t: Tensor) -> range:
    """The bytes of its storage from a tensor's first element to its last."""
    if not t.numel():
        return range(0)
    first = int(t.storage_offset())
    last = first + sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))
    return range(first * t.element_size(), (last + 1) * t.element_size())
