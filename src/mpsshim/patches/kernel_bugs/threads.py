"""Warn once when two threads use MPS, which can crash the process or corrupt results.

Reported in https://github.com/pytorch/pytorch/issues/197805. Only a lock round every op would
prevent it. The wrappers go on once MPS is used and there is a second thread, so
other programs pay nothing.
"""

import itertools
import threading
from typing import Any

import torch
from torch import Tensor

from mpsshim.base.stderr import warn
from mpsshim.dtypes.entry import methods
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use, internals, operands

# A thread that uses the GPU makes a tensor there, multiplies matrices, or reads a result. Optimizers
# call `item` for every parameter, so it is left out.
_WATCHED = {
    torch: "tensor as_tensor zeros ones full empty arange rand randn randint matmul",
    Tensor: "cpu tolist __matmul__",
}
_WARNING = (
    "two threads have used MPS. If they do so at the same time, the program can crash or give wrong "
    "values; keep the GPU's work in one thread, or hold one lock round all of it "
    "(https://github.com/pytorch/pytorch/issues/197805)"
)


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


def _watch(edits: Edits) -> None:
    users = itertools.count(1)
    state = methods.this_thread

    def note(*values: object) -> None:
        with internals.without_torch_function():
            is_used = any(map(_is_on_mps, values))
        if is_used and not internals.is_in_backward():  # autograd's thread takes turns with ours
            state.counted_by = note
            if next(users) == 2:
                warn(_WARNING)
                edits.record("note", "a second thread used the GPU", message="threads")

    def called(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if state.counted_by is not note:
            note(result, *args[:1])
        return result

    edits.set(methods, "note_thread", note)  # `Tensor.to` is too common for a second wrapper
    for owner, names in _WATCHED.items():
        for name in names.split():
            edits.wrap(owner, name, called)


def _is_on_mps(value: object) -> bool:
    return value.is_mps if isinstance(value, Tensor) else operands.names_mps(value)
