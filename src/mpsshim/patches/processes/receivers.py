"""Upload a pool's results in the thread that asks for them.

A pool or an executor unpickles results in a thread of its own, while the program may be using the
GPU, which two threads must not do at once. So that thread only makes empty tensors, which become
the real ones when the program fetches a result, or a callback is given one.
"""

import concurrent.futures
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpsshim.patches.processes import cargo
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, workers

fetches_upload = False  # a message may arrive while the patch is off
_waiting: list[tuple[Tensor, Callable[[], Tensor]]] = []


class Awaited(Tensor):
    """Stands for a tensor that has yet to be uploaded. Any earlier use uploads it too."""

    @classmethod
    def __torch_function__(
        cls, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        upload()
        return function(*args, **(kwargs or {}))


def install(edits: Edits) -> None:
    """Wrap the fetches at once, since one may bring a process its first MPS tensor."""

    def cover_pools(module: types.ModuleType) -> None:
        edits.wrap(module.ApplyResult, "__init__", _init_result)
        edits.wrap(module.ApplyResult, "get", _fetch)
        for name in ("next", "__next__"):
            edits.wrap(module.IMapIterator, name, _fetch)

    def cover_executors(module: types.ModuleType) -> None:
        edits.wrap(concurrent.futures.Future, "result", _fetch)

    edits.set(sys.modules[__name__], "fetches_upload", True)
    edits.on_undo(upload)
    edits.when_imported("multiprocessing.pool", cover_pools)
    edits.when_imported("concurrent.futures.process", cover_executors)


def now_or_later(make: Callable[[], Tensor]) -> Tensor:
    if not (fetches_upload and workers.is_collecting_results()):
        return make()
    with internals.without_torch_function():
        awaited = torch.empty(0, device="cpu")
    awaited.__class__ = Awaited
    with cargo.lock:
        _waiting.append((awaited, make))
    return awaited


def upload() -> None:
    """Make every awaited tensor the real one. After a failure, the rest are still awaited."""
    if not _waiting:
        return
    with cargo.lock, workers.as_in_a_new_thread():
        while _waiting:
            awaited, make = _waiting[-1]
            workers.become(awaited, make())
            _waiting.pop()


def _fetch(fetch: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = fetch(*args, **kwargs)
    upload()
    return result


def _init_result(
    init: Function, result: Any, /, pool: Any, callback: Any, error_callback: Any
) -> None:
    init(result, pool, callback and functools.partial(_call_back, callback), error_callback)


def _call_back(callback: Function, value: object) -> None:
    upload()
    callback(value)
