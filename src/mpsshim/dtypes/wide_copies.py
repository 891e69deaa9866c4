"""The float64 CPU copies that `float64_on_cpu` computes on, each kept in step with its original."""

import dataclasses
import weakref

import torch
from torch import Tensor

from mpsshim.dtypes.hosted.tensor import Hosted, alias
from mpsshim.dtypes.request import double_of
from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import plain_to, version_of, without_torch_function
from mpsshim.pytorch.operands import CPU
from mpsshim.pytorch.subclasses import storage_of


@dataclasses.dataclass
class _Pair:
    original: "weakref.ref[Tensor]"
    copy: Tensor
    versions: tuple[int, int] = (0, 0)  # of the two, when they last agreed


class WideCopies:
    """A copy lives as long as its original, so that a long call holds no old batch."""

    def __init__(self) -> None:
        self.device: torch.device | None = None  # of the first original that is not on the CPU
        self.dtypes: set[torch.dtype] = set()  # of the originals
        self.nbytes = 0
        self._by_original: dict[int, _Pair] = {}
        # Both by storage, so that a write is traced through any view or `.data`.
        self._by_copy: dict[int, _Pair] = {}
        self._overlapping: dict[int, dict[int, _Pair]] = {}

    def get(self, t: Tensor) -> Tensor:
        """`t` on the CPU and, if it is inexact, in float64 or complex128."""
        if t.is_cpu and t.dtype is double_of(t.dtype):
            return t
        self.device = self.device or (None if t.is_cpu else t.device)
        self.dtypes.add(t.dtype)
        if isinstance(t, Hosted):
            return alias(t)  # it is that already
        pair = self._by_original.get(id(t))
        if pair is None or pair.copy.requires_grad != t.requires_grad:
            pair = self._add(t)
        elif pair.versions[0] != version_of(t):
            self._refresh(pair, t)
        return pair.copy

    def forget(self, t: Tensor) -> None:
        self._remove(id(t))

    def write_back(self, written: Tensor) -> None:
        """Pass on a write to a copy, or to any tensor that shares its memory."""
        pair = self._by_copy.get(_storage_id(written))
        original = None if pair is None else pair.original()
        if pair is None or original is None:
            return
        is_counted = version_of(pair.copy) != pair.versions[1]
        is_parameter = original.is_leaf and original.requires_grad
        with torch.set_grad_enabled(torch.is_grad_enabled() and is_counted and not is_parameter):
            target = original if is_counted else original.data
            operands.write(target, plain_to(pair.copy, original.dtype))
        pair.versions = (version_of(original), version_of(pair.copy))
        for other in list(self._overlapping.get(_storage_id(original), {}).values()):
            if other is not pair and (neighbour := other.original()) is not None:
                self._refresh(other, neighbour)

    def write_back_the_rest(self) -> None:
        """Pass on the writes that Python did not see, such as TorchScript's."""
        for pair in list(self._by_original.values()):
            if version_of(pair.copy) != pair.versions[1]:
                self.write_back(pair.copy)

    def clear(self) -> None:
        for table in (self._by_original, self._by_copy, self._overlapping):
            table.clear()

    def _add(self, t: Tensor) -> _Pair:
        key = id(t)
        self._remove(key)
        # An inference tensor has no version by which a write could be seen.
        with torch.inference_mode(False), torch.set_grad_enabled(t.requires_grad):
            copy = plain_to(plain_to(t, CPU, copy=True), double_of(t.dtype))
        memory = _storage_id(t)
        original = weakref.ref(t, lambda dead: self._remove(key, memory))
        pair = _Pair(original, copy, (version_of(t), version_of(copy)))
        self._by_original[key] = self._by_copy[_storage_id(copy)] = pair
        self._overlapping.setdefault(memory, {})[key] = pair
        self.nbytes += operands.nbytes(t)
        return pair

    def _remove(self, key: int, memory: int | None = None) -> None:
        if (pair := self._by_original.pop(key, None)) is None:
            return
        with without_torch_function():
            self._by_copy.pop(_storage_id(pair.copy), None)
            if (original := pair.original()) is not None:
                memory = _storage_id(original)
        if memory in self._overlapping:
            self._overlapping[memory].pop(key, None)
            if not self._overlapping[memory]:
                del self._overlapping[memory]

    def _refresh(self, pair: _Pair, original: Tensor) -> None:
        pair.copy.data.copy_(plain_to(original.detach(), CPU))
        pair.versions = (version_of(original), version_of(pair.copy))


def _storage_id(t: Tensor) -> int:
    """torch keeps one Python object for a storage for as long as the storage lives."""
    return id(storage_of(t)) if operands.has_values(t) else id(t)
