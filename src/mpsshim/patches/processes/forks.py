"""In a child that was forked after the Metal device was created, make any use of MPS an error.

Metal does not survive a fork: such a child crashes or hangs. torch cannot be asked whether the
device exists without creating it, so wrappers watch for its first use, and then come off.
"""

import functools
import os
from typing import Any, NoReturn

import torch
from torch import Tensor

from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use, workers

_DEVICE_QUERIES = ("device_count", "synchronize", "empty_cache", "current_allocated_memory")

_active: dict[str, Edits] = {}  # has an entry while the patch is on
_refusing: dict[str, None] = {}  # has an entry while this process refuses MPS
_was_queried = False


class Unusable(Tensor):
    """A tensor that was sent to a process that cannot use MPS. It can only be sent on.

    The error waits for its first use, since a pool hangs if a worker cannot unpickle a task.
    """

    plain_class: type[Tensor] = Tensor  # what it is again in another process

    @classmethod
    def __torch_function__(cls, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise error()

    def __repr__(self) -> str:  # type: ignore[override]
        return "<an MPS tensor in a forked process, which cannot use it: start it with 'spawn'>"


def install(edits: Edits) -> None:
    edits.put(_active, "edits", edits)
    first_use.watch(edits)
    if _was_queried:
        return
    watch = edits.nested("first query")
    for name in _DEVICE_QUERIES:
        watch.wrap_if_present(torch.mps, name, functools.partial(_query, watch))


def device_exists() -> bool:
    """Whether this process, or one that it was forked from, has created the Metal device."""
    return first_use.has_happened() or _was_queried or workers.availability_was_asked()


def refuses_mps() -> bool:
    return bool(_refusing)


def error() -> RuntimeError:
    return RuntimeError(
        "MPS cannot be used in a process that was forked after its parent had used MPS or called "
        "is_available(). Start it with 'spawn': multiprocessing.get_context('spawn'), or "
        "DataLoader(..., multiprocessing_context='spawn')."
    )


def _query(watch: Edits, query: Function, /, *args: Any, **kwargs: Any) -> Any:
    global _was_queried
    _was_queried = True
    watch.undo()
    return query(*args, **kwargs)


def _refuse(function: Function, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise error()


def _after_fork() -> None:
    edits = _active.get("edits")
    if edits is not None and not _refusing and device_exists():
        edits.put(_refusing, edits.name, None)
        workers.replace_every_kernel(edits, error)
        edits.wrap(torch.mps, "synchronize", _refuse)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
