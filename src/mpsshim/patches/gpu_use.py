"""Watch where the run works and how it ends, so that the summary can say. It changes no result.

The shim does not choose the device, and some libraries choose the CPU on a Mac unless they are told
otherwise: scvi-tools 1.4 does so for `accelerator="auto"`. Such a run would end without a word.
"""

import multiprocessing.process
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mpsshim.base import settings
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import backward_engine, first_use, internals, private_calls
from mpsshim.recording import callers, ending, events, gpu_use

# Nearly every calculation has one of these.
_COMMON_WORK = {
    torch: ("sum", "mean", "matmul", "mm", "bmm", "einsum", "conv1d", "conv2d", "conv3d"),
    Tensor: ("sum", "mean", "__add__", "__sub__", "__mul__", "__matmul__"),
    torch.nn.functional: ("linear",),
}


def apply(edits: Edits) -> None:
    first_use.watch(edits)
    edits.when(facts.TENSOR_IS_ON_GPU, lambda edits: edits.record("note", gpu_use.MADE_TENSOR))
    edits.optional("training", _watch_training)
    edits.when(facts.TENSOR_IS_ON_GPU, lambda edits: edits.until(facts.GPU_COMPUTED, _watch_work))
    edits.when(facts.GPU_COMPUTED, lambda edits: edits.record("note", gpu_use.COMPUTED_ON_GPU))
    edits.until(facts.GPU_COMPUTED, _watch_cuda)
    edits.optional("endings", _watch_endings)
    if gpu_use.always_watched is None:
        gpu_use.always_watched = settings.mode(gpu_use.PATCH) != "off"
    edits.on_undo(lambda: setattr(gpu_use, "always_watched", False))


def probe() -> None:
    torch.ones((), requires_grad=True).backward()
    assert gpu_use.trained_on_cpu_alone(events.notes()), "training on the CPU goes unnoticed"


def _watch_work(edits: Edits) -> None:
    """Wait for the first calculation on the GPU. To see every op would slow them all."""
    for owner, names in _COMMON_WORK.items():
        for name in names:
            edits.wrap(owner, name, _note_work)


def _note_work(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    if type(result) is Tensor:  # a subclass may be hosted, or stand in while torch compiles
        with internals.without_torch_function():
            on_gpu = result.is_mps
        if on_gpu:
            facts.GPU_COMPUTED.establish()
    return result


def _watch_cuda(edits: Edits) -> None:
    for name in ("is_available", "device_count"):
        edits.wrap(torch.cuda, name, _ask_for_cuda)
    edits.wrap_if_present(torch.cuda, private_calls.START_CUDA, _start_cuda)


def _ask_for_cuda(ask: Function, /) -> Any:
    if not (answer := ask()) and callers.caller() not in callers.FRAMEWORKS:
        events.record(gpu_use.PATCH, "note", gpu_use.ASKED_FOR_CUDA)
    return answer


def _start_cuda(start: Function, /) -> None:
    try:
        start()
    except Exception:
        events.record(gpu_use.PATCH, "note", gpu_use.ASKED_FOR_CUDA)
        raise


def _watch_endings(edits: Edits) -> None:
    edits.wrap(sys, "exit", _exit)
    if threading.excepthook is threading.__excepthook__:  # or else the program deals with those
        edits.wrap(threading, "excepthook", _thread_failed)
    edits.wrap(multiprocessing.process.BaseProcess, "join", _join)


def _exit(leave: Function, status: object = None, /) -> None:
    try:
        leave(status)
    except SystemExit as request:
        if callers.caller() != "multiprocessing":  # it passes on the status of a worker's own exit
            ending.note_exit(request)
        raise


def _thread_failed(show: Function, failure: threading.ExceptHookArgs, /) -> None:
    if failure.exc_type is not SystemExit:
        ending.record(failure.exc_value)
    show(failure)


def _join(join: Function, worker: Any, /, *args: Any, **kwargs: Any) -> None:
    """A pool ends its workers by a signal, which is no failure."""
    join(worker, *args, **kwargs)
    if worker.exitcode not in (None, 0, -signal.SIGTERM, -signal.SIGKILL):
        ending.record_failed_worker(worker.exitcode)


def _watch_training(edits: Edits) -> None:
    """Note the device of a backward pass's loss, if that of the pass before was another."""

    def note(outputs: Sequence[Any]) -> None:
        if not outputs or type(loss := outputs[0]) is not Tensor:
            return  # a subclass may be hosted, or stand in while torch compiles
        with internals.without_torch_function():
            on_gpu, on_cpu = loss.is_mps, loss.is_cpu
        if (on_gpu or on_cpu) and on_gpu is not watch.was_on_gpu:
            watch.was_on_gpu = on_gpu
            what = gpu_use.TRAINED_ON_GPU if on_gpu else gpu_use.TRAINED_ON_CPU
            events.record(gpu_use.PATCH, "note", what, message=None if on_gpu else "cpu-training")

    def forget() -> None:
        watch.was_on_gpu = None

    def first_pass(run: Function, outputs: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
        note(outputs)
        if watch.was_on_gpu is not None:
            first.undo()
        return run(outputs, *args, **kwargs)

    watch = backward_engine.DeviceWatch(note)
    events.on_clear.append(forget)
    edits.on_undo(lambda: events.on_clear.remove(forget))
    backward_engine.watch_device(edits, watch)
    first = edits.nested("first pass")  # until MPS is used, every later pass is on the CPU too
    first.until(facts.MPS_IS_USED, lambda part: part.wrap(*internals.BACKWARD_ENGINE, first_pass))
