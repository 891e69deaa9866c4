"""Copy tensors between the CPU and the real device, count that, and copy nothing twice.

A copy is reused while neither side has been written. torch counts most writes in a tensor's
version. `invalidation.py` covers the rest: aliases made by `.data`, and kernels that count nothing.
"""

import functools
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from mpsshim.dtypes.hosted import work
from mpsshim.pytorch import internals, operands, subclasses
from mpsshim.pytorch.internals import plain_to, version_of
from mpsshim.pytorch.operands import CPU, MPS

_MOST_COPIES = 256  # a copy of a leaf keeps the leaf alive, through its gradient's way back


class _Copy(NamedTuple):
    original: "weakref.ref[Tensor]"
    copy: Tensor
    versions: tuple[int, int]


_copies: dict[int, _Copy] = {}
_aliased: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()  # results that gave `.data`
writes_are_watched: dict[str, None] = {}  # has an entry while `invalidation.py` is installed


def download(t: Tensor) -> Tensor:
    """A new CPU copy of a device tensor."""
    copy = plain_to(t, CPU)
    work.count_crossing(copy, to_cpu=True)
    return copy


def upload(t: Tensor) -> Tensor:
    """A new device copy of a CPU tensor."""
    work.count_crossing(t, to_cpu=False)
    return plain_to(t, MPS)


def upload_result(t: Tensor) -> Tensor:
    """Upload a tensor that nobody else holds, and keep it in case the values are wanted back."""
    result = upload(t)
    if not t.requires_grad and _can_reuse(result):
        _remember(result, t)
    return result


def for_reading(t: Tensor) -> Tensor:
    """`t` in the other place. The caller must neither write the copy nor give it away."""
    if not _can_reuse(t):
        return download(t) if t.is_mps else upload(t)
    known = _copies.get(id(t))
    if known is not None and _is_current(known, t):
        return known.copy
    copy = download(t) if t.is_mps else upload(t)
    if _has_no_hidden_alias(t):
        _remember(t, copy)
    return copy


def note_alias(t: Tensor) -> None:
    """Note that `t` has an alias, or new memory, whose writes its version will not count."""
    _copies.pop(id(t), None)
    base = internals.base_of(t)
    if not (t.is_leaf and base is t) and operands.has_values(t):
        _aliased.add(t.untyped_storage())
    if _copies and operands.has_values(t):
        storage = t.untyped_storage()
        for key, known in list(_copies.items()):
            original = known.original()
            if original is not None and original.untyped_storage() is storage:
                _copies.pop(key, None)


def forget_all() -> None:
    _copies.clear()


def _can_reuse(t: Tensor) -> bool:
    return (
        bool(writes_are_watched)
        and not (torch.is_inference_mode_enabled() or t.is_inference())
        and not (internals.is_transforming() or internals.is_tracing())
        and operands.has_values(t)
    )


def _has_no_hidden_alias(t: Tensor) -> bool:
    """Autograd shares the storage of a result, so for those only `.data` is held against it."""
    if t.is_leaf:
        return subclasses.is_only_user_of_storage(t)
    base = internals.base_of(t)
    return not base.is_leaf and t.untyped_storage() not in _aliased


def _is_current(known: _Copy, t: Tensor) -> bool:
    has_history = known.copy.requires_grad
    suits = has_history == t.requires_grad or not (has_history or torch.is_grad_enabled())
    unwritten = known.versions == (version_of(t), version_of(known.copy))
    return suits and unwritten and known.original() is t and known.copy.is_mps != t.is_mps


def _remember(t: Tensor, copy: Tensor) -> None:
    key = id(t)
    _copies.pop(key, None)
    if len(_copies) >= _MOST_COPIES:
        _copies.pop(next(iter(_copies.copy())), None)
    original = weakref.ref(t, functools.partial(_forget, key))
    _copies[key] = _Copy(original, copy, (version_of(t), version_of(copy)))


def _forget(key: int, dead: object) -> None:
    _copies.pop(key, None)
