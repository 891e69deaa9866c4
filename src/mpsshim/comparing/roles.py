"""Run a program in one role, in this process, and take everything off again afterwards."""

import contextlib
import os
import platform
import time
import traceback
from collections.abc import Callable, Iterator
from unittest import mock

import torch

from mpsshim.base import versions
from mpsshim.base.release import __version__
from mpsshim.base.settings import Mode
from mpsshim.comparing import on_cpu
from mpsshim.comparing.draws import Draws
from mpsshim.comparing.observer import Observer
from mpsshim.comparing.records import Request, Run, Step
from mpsshim.comparing.rounding import Rounding
from mpsshim.patching import facts, rebinding
from mpsshim.patching.edits import Edits
from mpsshim.patching.patch import State
from mpsshim.recording import callsites, events
from mpsshim.runtime import manager

# They change no number. They let a program that asks for a GPU start, or watch it.
_IN_A_REFERENCE = ("cuda", "deepsensor", "torch_api", "gpu_use", "processes")
_OUTERMOST = 2_000_000
_STEPS_TIMED = 5


class Enough(BaseException):
    """Ends a program that has taken its steps."""


def play(
    program: Callable[[], object],
    request: Request,
    run: Run,
    on_step: Callable[[int], object] = lambda number: None,
    on_enough: Callable[[], None] = lambda: None,
) -> None:
    """Run a program, and fill in `run`. `on_enough` may end the process in place of `Enough`."""
    instruments, times = _new_edits(), list[float]()

    def end_step(step: Step) -> None:
        if observer.is_recording:
            run.append(step)
            on_step(step.number)
        if request.steps is None or step.number < request.steps or not step.is_training:
            return
        run.was_stopped, observer.is_recording = True, False
        instruments.undo()
        if request.is_timed and len(times) <= _STEPS_TIMED + 1:  # the first one warms up
            times.append(_time(request))
            run.seconds = (times[-1] - times[1]) / (len(times) - 2) if len(times) > 2 else None
            return
        _conclude(run)
        on_enough()
        raise Enough

    rounding = request.noise and Rounding(request.noise)
    observer = Observer(end_step, rounding.move_parameter if rounding else lambda parameter: None)
    with _cast(request) as edits:
        edits.on_undo(instruments.undo)
        with rebinding.one_batch():
            observer.install(edits)
            observer.watch_downloads(instruments)
            Draws(lambda: observer.step.number).install(instruments)
            if rounding:
                rounding.install(instruments)
        try:
            result = program()
            if not run.was_stopped:
                run.unchecked += observer.note_result(result)
        except Enough:
            return
        except (Exception, SystemExit) as error:
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            run.error = None if is_clean_exit or run.was_stopped else _describe(error)
        if observer.is_recording:
            run.append(observer.step)
        _conclude(run)


def time_whole(program: Callable[[], object], request: Request) -> float:
    """The seconds that a program takes in a role, with no instruments."""
    with _cast(request):
        started = _time(request)
        program()
        return _time(request) - started


@contextlib.contextmanager
def _cast(request: Request) -> Iterator[Edits]:
    """Set the patches and the variables for a role."""
    names = manager.status()
    off: dict[str, Mode] = {name: "off" for name in names if name not in _IN_A_REFERENCE}
    tried: dict[str, Mode] = {"heal": "on"} if "MPSSHIM_HEAL" in request.variables else {}
    variables = {**request.variables, "MPSSHIM_LOG": "quiet", "TORCHDYNAMO_DISABLE": "1"}
    with contextlib.ExitStack() as stack:
        stack.enter_context(events.apart())
        if request.variables or not request.on_gpu:  # a patch reads its variables as it is applied
            stack.enter_context(manager.imposed(off))
        stack.enter_context(mock.patch.dict(os.environ, variables))
        if request.on_gpu:
            stack.enter_context(manager.imposed(tried))
        edits = _new_edits()
        stack.callback(edits.undo)
        # Only the CPU has this shortcut, which also skips padded positions.
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        if not request.on_gpu:
            with rebinding.one_batch():
                on_cpu.install(edits.nested("reference"))
            if names["cuda"].state is State.APPLIED:
                on_cpu.say_cuda(edits)
        yield edits


def _new_edits() -> Edits:
    edits = Edits("compare", late=True, rank=_OUTERMOST)
    edits.stays = True
    return edits


def _time(request: Request) -> float:
    if request.on_gpu:
        torch.mps.synchronize()
    return time.perf_counter()


def _conclude(run: Run) -> None:
    run.events = events.snapshot()
    run.used_gpu = facts.MPS_IS_USED.holds
    run.machine = {
        "torch": str(torch.__version__),
        "mpsshim": __version__,
        "macos": versions.macos_version(),
        "chip": getattr(torch.backends.mps, "get_name", platform.machine)()
        if _is_a_mac()
        else None,
        "simulated": versions.is_simulated(),
    }


def _is_a_mac() -> bool:
    return platform.system() == "Darwin" and versions.mps_responds()


def _describe(error: BaseException) -> str:
    """A traceback without the frames that only ran the program or passed a call on."""
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = [
        frame
        for frame in described.stack
        if not (callsites.is_ours(frame.filename) or "runpy" in frame.filename)
    ]
    return "".join(described.format()).rstrip()
