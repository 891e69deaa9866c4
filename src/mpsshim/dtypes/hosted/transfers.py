"""Copy tensors between the CPU and the real device, count that, and copy nothing twice.

A copy is reused while neither side has been written. torch counts most writes in a tensor's
version. `invalidation.py` covers the rest: aliases such as `.data`, and kernels that count nothing.
"""

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mpsshim.dtypes.hosted import work
from mpsshim.pytorch import internals, operands, subclasses
from mpsshim.pytorch.internals import plain_to, version_of
from mpsshim.pytorch.operands import CPU, MPS
from mpsshim.pytorch.subclasses import storage_of

_MOST_COPIES = 256


class _Copy(NamedTuple):
    original: "weakref.ref[Tensor]"
    copy: Tensor
    versions: tuple[int, int]
    storages: tuple[int, int]  # their ids: torch keeps one Python object while a storage lives
    is_of_leaf: bool


_copies: dict[int, _Copy] = {}
_aliased: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()  # results that gave `.data`
writes_are_watched: dict[str, None] = {}  # has an entry while `invalidation.py` is installed


def download(t: Tensor) -> Tensor:
    """A new CPU copy of a device tensor."""
    copy = plain_to(t, CPU, copy=True)  # in a trace, the flag tells it from the program's own move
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
    if not (t.is_leaf and internals.base_of(t) is t) and operands.has_values(t):
        _aliased.add(storage_of(t))
    forget(t)


def forget(t: Tensor) -> None:
    """Forget the copies of every tensor in `t`'s memory."""
    _copies.pop(id(t), None)
    if _copies and operands.has_values(t):
        storage = id(storage_of(t))
        _forget_where(lambda known: storage in known.storages)


def release_leaves() -> None:
    """Forget the copies that keep their original alive, through its gradient's way back."""
    if _copies:
        _forget_where(lambda known: known.is_of_leaf and known.copy.requires_grad)


def has_copies() -> bool:
    return bool(_copies)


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
    return not base.is_leaf and storage_of(t) not in _aliased


def _is_current(known: _Copy, t: Tensor) -> bool:
    has_history = known.copy.requires_grad
    suits = has_history == t.requires_grad or not (has_history or torch.is_grad_enabled())
    suits = suits and known.is_of_leaf == t.is_leaf  # `detach_` counts no write
    unwritten = known.versions == (version_of(t), version_of(known.copy))
    return suits and unwritten and known.original() is t and known.copy.is_mps != t.is_mps


def _remember(t: Tensor, copy: Tensor) -> None:
    key = id(t)
    _copies.pop(key, None)
    if len(_copies) >= _MOST_COPIES:
        _copies.pop(next(iter(_copies.copy())), None)
    original = weakref.ref(t, functools.partial(_forget_dead, key))
    versions = version_of(t), version_of(copy)
    storages = id(storage_of(t)), id(storage_of(copy))
    _copies[key] = _Copy(original, copy, versions, storages, t.is_leaf)


def _forget_where(is_stale: Callable[[_Copy], bool]) -> None:
    for key, known in _copies.copy().items():
        if is_stale(known):
            _copies.pop(key, None)


def _forget_dead(key: int, dead: object) -> None:
    _copies.pop(key, None)
