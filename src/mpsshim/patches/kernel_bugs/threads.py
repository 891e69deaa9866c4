"""Warn once when two threads use MPS, which can crash the process or corrupt results.

Reported in https://github.com/pytorch/pytorch/issues/197805. Only a lock round every op would
prevent it. The wrappers go on when a second thread starts, so other programs pay nothing.
"""

import functools
import itertools
import threading
from typing import Any

import torch
from torch import Tensor

from mpsshim.base.stderr import warn
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals
from mpsshim.recording import events

# A thread that uses the GPU makes a tensor there, multiplies matrices, or reads a result.
_WATCHED = {
    torch: "tensor as_tensor zeros ones full empty arange rand randn randint matmul",
    Tensor: "to cpu item tolist backward __matmul__",
}
_WARNING = (
    "two threads have used MPS. If they do so at the same time, the program can crash or give wrong "
    "values; keep the GPU's work in one thread, or hold one lock round all of it "
    "(https://github.com/pytorch/pytorch/issues/197805)"
)


class _ThreadState(threading.local):
    has_used_mps = False


class _Watch:
    def __init__(self, edits: Edits) -> None:
        self._edits: Edits | None = edits
        self._lock = threading.Lock()
        self._users = itertools.count(1)
        self._thread = _ThreadState()

    def begin(self) -> None:
        with self._lock:
            edits, self._edits = self._edits, None
        if edits is None:
            return
        for owner, names in _WATCHED.items():
            for name in names.split():
                edits.wrap(owner, name, self._called)

    def _called(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not self._thread.has_used_mps:
            with internals.without_torch_function():
                used = _is_on_mps(result) or (args and _is_on_mps(args[0]))
            if used and not internals.is_in_backward():  # autograd's thread takes turns with ours
                self._thread.has_used_mps = True
                if next(self._users) == 2:
                    warn(_WARNING)
                    what = "a second thread used the GPU"
                    events.record("kernel_bugs", "note", what, message="threads")
        return result


def install(edits: Edits) -> None:
    watch = _Watch(edits)
    edits.wrap(threading.Thread, "start", functools.partial(_start, watch))
    if threading.active_count() > 1:
        watch.begin()


def _start(watch: _Watch, start: Function, thread: threading.Thread, /) -> Any:
    watch.begin()
    return start(thread)


def _is_on_mps(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_mps
