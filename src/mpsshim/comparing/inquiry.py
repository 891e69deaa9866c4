"""Choose the runs that a verdict needs: three if all is well, and more to confirm and explain."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from mpsshim.comparing import wording
from mpsshim.comparing.comparison import Comparison, Remedy
from mpsshim.comparing.judge import Judgement, judge, unsteadiness
from mpsshim.comparing.records import Noise, Request, Run
from mpsshim.recording import messages, op_settings

Runner = Callable[[Request], Run]

# A value that lies at a threshold, such as a ReLU's, crosses it in some runs and not in others.
# Of two runs with opposite noise one does, so these show it where the first noisy run did not.
_NOISES = (Noise(1, 2), Noise(1, -2), Noise(2, 4), Noise(2, -4), Noise(3, 4), Noise(3, -4))
IS_TIMED = sys.platform == "darwin"  # a simulated GPU's speed says nothing
_SUSPECT_BAND = 1e-4  # a wider one may be the program's own randomness


def inquire(runner: Runner, steps: int | None) -> Comparison:
    return _Inquiry(runner, steps).verdict()


class _Inquiry:
    def __init__(self, runner: Runner, steps: int | None) -> None:
        self._runner, self._steps = runner, steps
        self._noisy: list[Run] = []

    def verdict(self) -> Comparison:
        gpu = self._runner(Request(True, self._steps, is_timed=IS_TIMED))
        result = Comparison("unknown", machine=gpu.machine, unchecked=list(gpu.unchecked))

        def unknown(reason: str, error: str | None = None) -> Comparison:
            return dataclasses.replace(result, reason=reason, error=error)

        if gpu.error and not any(step.seen for step in gpu.steps()):
            return unknown(wording.CRASHED.format("GPU"), gpu.error)
        if not (gpu.used_gpu or gpu.error):
            return unknown(wording.GPU_UNUSED)
        self._reference = self._runner(Request(False, self._steps, is_timed=IS_TIMED))
        if self._reference.error:
            return unknown(wording.CRASHED.format("CPU"), self._reference.error)
        if any(seen.on_gpu for step in self._reference.steps() for seen in step.seen.values()):
            return unknown(wording.REFERENCE_ON_GPU)
        self._noisy.append(self._runner(Request(False, self._steps, _NOISES[0])))
        found = judge(self._reference, gpu, self._noisy)
        if found.difference or found.widest_band > _SUSPECT_BAND:
            again = self._runner(Request(False, self._steps))
            if unsteady := unsteadiness(self._reference, again, gpu):
                return unknown(wording.cpu_runs_disagree(unsteady))
        found = self._confirmed(gpu, found)
        result = dataclasses.replace(result, found=found, was_stopped=gpu.was_stopped)
        result.was_narrowed = any(event.kind == "narrowed" for event in gpu.events)
        result.kept_float64 = any(
            messages.name_of(event) == "float64-on-cpu" for event in gpu.events
        )
        if gpu.seconds and self._reference.seconds:
            result.seconds = (gpu.seconds, self._reference.seconds)
        if found.difference:
            return dataclasses.replace(
                result, verdict="differ", error=gpu.error, **self._cure(result)
            )
        if gpu.error:
            return unknown(wording.CRASHED.format("GPU"), gpu.error)
        if reason := _why_not_agreed(found, gpu):
            return unknown(reason, self._noisy[0].error)
        return dataclasses.replace(result, verdict="agree")

    def _confirmed(self, run: Run, found: Judgement) -> Judgement:
        """A difference stands only if no other noisy reference accounts for it."""
        for noise in _NOISES[len(self._noisy) :]:
            if (difference := found.difference) is None:
                break
            short = self._runner(Request(False, difference.step or self._steps, noise))
            later = judge(self._reference, run, [*self._noisy, short]).difference
            if short.was_stopped and (later is None or later.step != difference.step):
                short = self._runner(Request(False, self._steps, noise))
            self._noisy.append(short)
            found = judge(self._reference, run, self._noisy)
        return found

    def _agrees(self, variables: dict[str, str], tried: list[str]) -> Run | None:
        tried.append(wording.as_settings(variables))
        run = self._runner(Request(True, self._steps, variables=variables))
        found = self._confirmed(run, judge(self._reference, run, self._noisy))
        return None if run.error or found.difference or _why_not_agreed(found, run) else run

    def _cure(self, result: Comparison) -> dict[str, Any]:
        """A remedy that a run has agreed with, if there is one, and what was tried."""
        tried: list[str] = []
        exact = {"MPSSHIM_FLOAT64": "exact"} if result.was_narrowed else {}
        if exact and self._agrees(exact, tried):
            return {"remedy": Remedy(exact), "tried": tried}
        for base in ({}, exact) if exact else ({},):
            healed = {**base, "MPSSHIM_HEAL": "1"}
            run = self._agrees(healed, tried)
            if run and (findings := [event for event in run.events if event.kind == "finding"]):
                lasting = {**base, **op_settings.named_in(findings)}
                is_lasting = lasting != base and self._agrees(lasting, tried)
                return {
                    "remedy": Remedy.of(lasting if is_lasting else healed, findings),
                    "tried": tried,
                }
        return {"tried": tried}


def _why_not_agreed(found: Judgement, run: Run) -> str | None:
    if not found.saw_gpu or found.model_is_on_gpu is False:
        return wording.NOTHING_FROM_GPU
    if found.is_nan and not found.steps:
        return wording.NAN_ON_CPU
    if not found.values or (found.hidden_from and not found.steps):
        return wording.ALL_HIDDEN if found.widest_band > _SUSPECT_BAND else wording.NOTHING_COMPARED
    has_result = run.unchecked or any(key[0] == "result" for key in found.hidden)
    if has_result and not (found.results or found.steps):
        return wording.RESULT_NOT_COMPARED
    return None
