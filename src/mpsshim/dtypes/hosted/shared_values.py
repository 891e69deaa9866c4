"""Keep a hosted sparse tensor in step with the device tensor that it was made of.

`torch.sparse_csr_tensor(rows, columns, values)` and its kin do not copy: a write to `values` changes
the sparse tensor, and the reverse. A hosted one holds a copy of them, so each call on it first looks
for a write on the device, and afterwards passes its own writes on.
"""

import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes.hosted import transfers
from mpsshim.dtypes.hosted.tensor import Hosted
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import operands
from mpsshim.pytorch.operands import CPU, Args, Kwargs
from mpsshim.pytorch.subclasses import storage_of, without_subclasses


@dataclasses.dataclass
class _Link:
    source: Tensor
    memory: torch.UntypedStorage  # the source's, until `.data` is assigned
    stride: tuple[int, ...]  # of the hosted copy
    last_seen: Tensor  # the source's values, on the CPU


# By the memory of the hosted values, which views and transposes share.
links: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Link]" = weakref.WeakKeyDictionary()


def link(sparse: Tensor, source: Tensor, copy: Tensor) -> None:
    """Note that `sparse` was made of `copy`, a download of `source`. Subclass handling is off."""
    is_plain = operands.has_values(source) and source.numel() and 0 not in source.stride()
    if is_plain and operands.share_memory(operands.stored_values(sparse), copy):
        last_seen = copy.detach().clone()
        links[storage_of(copy)] = _Link(source, storage_of(source), copy.stride(), last_seen)


def refresh(value: Any) -> None:
    """Bring the writes made on the device to the hosted tensors in a value, which are to be read."""
    if not links:
        return
    with without_subclasses():
        for found, values in _linked(value):
            with torch.no_grad():
                now = transfers.for_reading(found.source)
                if now is not found.last_seen and not _bits(now).equal(_bits(found.last_seen)):
                    values.copy_(now)
                    transfers.forget(values)
            found.last_seen = now


def call(run: Function, function: Function, types: Any, args: Args, kwargs: Kwargs) -> Any:
    """Make a call that has hosted operands, through `run`, while some tensor is linked."""
    refresh((args, kwargs))
    result = run(function, types, args, kwargs)
    with without_subclasses():
        for found, values in _linked(operands.targets(function, args, kwargs)):
            found.source.data.copy_(transfers.upload(values))  # `.data` tells `transfers.py`
            found.last_seen = values.clone()
    return result


def _linked(value: Any) -> Iterator[tuple[_Link, Tensor]]:
    """The link of each hosted tensor that has one, with the hosted copy of the whole source."""
    for t in operands.tensors(value):
        if not isinstance(t, Hosted) or (memory := operands.memory_of(t)) is None:
            continue
        found = links.get(memory)
        if found is not None and storage_of(found.source) is found.memory:
            empty = torch.empty(0, dtype=found.last_seen.dtype, device=CPU)
            yield found, empty.set_(memory, 0, found.last_seen.shape, found.stride)


def _bits(t: Tensor) -> Tensor:
    """A NaN is equal to itself in these."""
    return t.detach().reshape(-1).view(torch.uint8)
