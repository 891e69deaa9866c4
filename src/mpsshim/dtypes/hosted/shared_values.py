"""Keep a hosted sparse tensor in step with the device tensor that it was made of.

`torch.sparse_csr_tensor(rows, columns, values)` and its kin do not copy: a write to `values` changes
the sparse tensor, and the reverse. A hosted one cannot share the device's memory. So each call on
it downloads `values`, and tells by their bits which side has been written.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes.hosted import transfers
from mpsshim.dtypes.hosted.tensor import Hosted
from mpsshim.pytorch import operands
from mpsshim.pytorch.operands import CPU
from mpsshim.pytorch.subclasses import storage_of, without_subclasses


@dataclasses.dataclass
class _Link:
    source: Tensor  # on the device
    stride: tuple[int, ...]  # of the hosted copy
    agreed: Tensor  # the values that both sides last held, on the CPU


# By the memory of the hosted values, which views and transposes share.
links: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Link]" = weakref.WeakKeyDictionary()


def link(sparse: Tensor, source: Tensor, copy: Tensor) -> None:
    """Note that `sparse` was made of `copy`, a download of `source`. Subclass handling is off."""
    is_plain = operands.has_values(source) and source.numel() and 0 not in source.stride()
    if is_plain and operands.share_memory(operands.stored_values(sparse), copy):
        links[storage_of(copy)] = _Link(source.data, copy.stride(), copy.detach().clone())


def refresh(value: Any) -> None:
    """Bring the writes made on the device to the hosted tensors in a value, which are to be read."""
    if not links:
        return
    with without_subclasses():
        for found, values in _linked(value):
            if not transfers.same_bits(now := transfers.download(found.source), found.agreed):
                values.copy_(now)
                found.agreed = now


@contextlib.contextmanager
def in_step(value: Any) -> Iterator[None]:
    """Refresh the hosted tensors in a value, and afterwards pass their writes on to the device."""
    refresh(value)
    yield
    with without_subclasses():
        for found, values in _linked(value):
            if not transfers.same_bits(values, found.agreed):
                found.source.copy_(transfers.upload(values))
                found.agreed = values.clone()


def _linked(value: Any) -> Iterator[tuple[_Link, Tensor]]:
    """Each link of the hosted tensors in a value, with the hosted copy of its whole source."""
    hosted = (t for t in operands.tensors(value) if isinstance(t, Hosted)) if links else ()
    for memory in dict.fromkeys(map(operands.memory_of, hosted)):
        if memory is not None and (found := links.get(memory)) is not None:
            empty = torch.empty(0, dtype=found.agreed.dtype, device=CPU)
            yield found, empty.set_(memory, 0, found.agreed.shape, found.stride)
