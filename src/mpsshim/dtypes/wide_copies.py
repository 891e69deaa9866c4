"""The float64 CPU copies that one call of `float64_on_cpu` computes on.

A copy holds digits that its original cannot, so it lasts for the call. Each time that the function
names the original, its values are read again, since torch does not count every write.
"""

import dataclasses
import weakref

import torch
from torch import Tensor

from mpsshim.dtypes.hosted.tensor import Hosted, alias
from mpsshim.dtypes.hosted.transfers import same_bits
from mpsshim.dtypes.request import double_of
from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import plain_to, version_of
from mpsshim.pytorch.operands import CPU
from mpsshim.pytorch.subclasses import storage_of


@dataclasses.dataclass
class _Pair:
    original: "weakref.ref[Tensor]"
    memory: int  # the original's
    copy: Tensor
    agreed: Tensor  # the original's values, on the CPU, when the two last agreed
    version: int  # the copy's at that time


class WideCopies:
    """Makes the copies and writes them back. Each dies with its original, as an old batch must."""

    def __init__(self) -> None:
        self.device: torch.device | None = None  # of the first original that is not on the CPU
        self.dtypes: set[torch.dtype] = set()  # of the originals
        self.nbytes = 0
        self._by_original: dict[int, _Pair] = {}
        # By storage, so that a write is traced through any view or `.data`.
        self._by_copy: weakref.WeakValueDictionary[int, _Pair] = weakref.WeakValueDictionary()

    def get(self, t: Tensor) -> Tensor:
        """`t` on the CPU and, if it is inexact, in float64 or complex128."""
        if t.is_cpu and t.dtype is double_of(t.dtype):
            return t
        self.device = self.device or (None if t.is_cpu else t.device)
        self.dtypes.add(t.dtype)
        if isinstance(t, Hosted):
            return alias(t)  # it is that already
        pair = self._by_original.get(id(t))
        is_like = pair and (pair.copy.requires_grad, pair.copy.shape) == (t.requires_grad, t.shape)
        if pair is None or not (is_like and operands.has_values(t)):
            return self._add(t)
        _refresh(pair, t)
        return pair.copy

    def forget(self, t: Tensor) -> None:
        self._by_original.pop(id(t), None)

    def write_back(self, written: Tensor) -> None:
        """Pass on a write to a copy, or to any tensor that shares its memory."""
        pair = self._by_copy.get(_storage_id(written))
        if pair is None or (original := pair.original()) is None:
            return
        is_counted = version_of(pair.copy) != pair.version
        is_parameter = original.is_leaf and original.requires_grad
        with torch.set_grad_enabled(torch.is_grad_enabled() and is_counted and not is_parameter):
            values = plain_to(pair.copy, original.dtype, copy=True)
            operands.write(original if is_counted else original.data, values)
        pair.agreed, pair.version = values.detach(), version_of(pair.copy)
        for other in list(self._by_original.values()):
            overlaps = other is not pair and other.memory == pair.memory
            if overlaps and (neighbour := other.original()) is not None:
                _refresh(other, neighbour)

    def finish(self) -> None:
        """Pass on the writes that Python did not see, such as TorchScript's, and drop the copies."""
        for pair in list(self._by_original.values()):
            if version_of(pair.copy) != pair.version or (
                operands.has_values(pair.copy)
                and not same_bits(plain_to(pair.copy.detach(), pair.agreed.dtype), pair.agreed)
            ):
                self.write_back(pair.copy)
        self._by_original.clear()

    def _add(self, t: Tensor) -> Tensor:
        # Autograd must be able to use the copy later, and to count its writes.
        with torch.inference_mode(False), torch.set_grad_enabled(t.requires_grad):
            values = plain_to(t, CPU, copy=True)
            copy = plain_to(values, double_of(t.dtype), copy=True)
        key = id(t)
        original = weakref.ref(t, lambda dead: self._by_original.pop(key, None))
        pair = _Pair(original, _storage_id(t), copy, values.detach(), version_of(copy))
        self._by_original[key] = self._by_copy[_storage_id(copy)] = pair
        self.nbytes += operands.nbytes(t)
        return copy


def _refresh(pair: _Pair, original: Tensor) -> None:
    """Give the copy its original's values, if those have changed."""
    if not same_bits(now := plain_to(original.detach(), CPU, copy=True), pair.agreed):
        pair.copy.data.copy_(now)
        pair.agreed = now


def _storage_id(t: Tensor) -> int:
    """The identity of a tensor's memory: torch keeps one Python object while a storage lives."""
    return id(storage_of(t)) if operands.has_values(t) else id(t)
