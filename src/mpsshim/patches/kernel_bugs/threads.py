"""Two threads that use MPS at once can crash the process or corrupt results, up to torch 2.14.

Reported in https://github.com/pytorch/pytorch/issues/197805. Only a lock round every op would
prevent it, so this warns once. Worker threads also take turns at `Tensor.to`, which is all that a
pool does that loads weights. The wrappers go on once MPS is used and there is a second thread, so
other programs pay nothing.
"""

import contextlib
import itertools
import threading
from typing import Any

import torch
from torch import Tensor

from mpsshim.base.locks import new_lock
from mpsshim.base.stderr import warn
from mpsshim.dtypes.entry import methods
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use, internals, operands, quirks

# A thread that uses the GPU makes a tensor there, multiplies matrices, or reads a result. Optimizers
# call `item` for every parameter, so it is left out.
_WATCHED = {
    torch: "tensor as_tensor zeros ones full empty arange rand randn randint matmul",
    Tensor: "cpu tolist __matmul__",
}
_FIXED_IN = quirks.THREADS_AND_MEMORY_FIXED_IN
_WARNING = (
    "two threads have used MPS. If they do so at the same time, the program can crash or give wrong "
    f"values; keep the GPU's work in one thread, or upgrade to torch {_FIXED_IN}, which fixes this "
    "(https://github.com/pytorch/pytorch/issues/197805)"
)
_turn = new_lock()


def install(edits: Edits) -> None:
    first_use.watch(edits)
    internals.optional(edits, "conversions", methods.install)
    edits.when(facts.MPS_IS_USED, _look_for_threads)
    edits.when(facts.SECOND_THREAD_STARTED, _watch)


def _look_for_threads(edits: Edits) -> None:
    edits.wrap(threading.Thread, "start", _start)
    if threading.active_count() > 1:
        facts.SECOND_THREAD_STARTED.establish()


def _start(start: Function, thread: threading.Thread, /) -> Any:
    facts.SECOND_THREAD_STARTED.establish()
    return start(thread)


class _Thread(threading.local):
    is_counted = False


def _watch(edits: Edits) -> None:
    users, thread = itertools.count(1), _Thread()

    def note(*values: object) -> bool:
        with internals.without_torch_function():
            is_used = any(map(_is_on_mps, values))
        # Autograd's thread takes turns with ours.
        if is_used and not thread.is_counted and not internals.is_in_backward():
            thread.is_counted = True
            if next(users) == 2:
                warn(_WARNING)
                edits.record("note", "a second thread used the GPU", message="threads")
        return is_used

    def called(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not thread.is_counted:
            note(result, *args[:1])
        return result

    def in_turn(to: Function, /, *args: Any, **kwargs: Any) -> Any:
        is_main = threading.current_thread() is threading.main_thread()
        must_wait = note(*args, *kwargs.values()) and not is_main
        methods.this_thread.skips = in_turn
        try:
            with _turn if must_wait else contextlib.nullcontext():
                return to(*args, **kwargs)
        finally:
            if not (is_main and thread.is_counted):
                methods.this_thread.skips = None

    edits.set(methods, "around_to", in_turn)  # `Tensor.to` is too common for a second wrapper
    for owner, names in _WATCHED.items():
        for name in names.split():
            edits.wrap(owner, name, called)


def _is_on_mps(value: object) -> bool:
    return value.is_mps if isinstance(value, Tensor) else operands.names_mps(value)
