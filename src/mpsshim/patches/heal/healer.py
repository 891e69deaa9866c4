"""Give each call its pattern's remedy, and find that remedy on the calls that are checked."""

from pathlib import Path
from typing import Any

import torch

from mpsshim.base import settings
from mpsshim.base.stderr import say, warn
from mpsshim.checking import aliases, answers, patterns, reproduction, rerun
from mpsshim.checking.case import Case, can_hold
from mpsshim.checking.mode import Proceed, hidden
from mpsshim.checking.patterns import Pattern, Patterns
from mpsshim.ops import forced
from mpsshim.patches.heal import probes, remedies, trial
from mpsshim.patches.heal.remedies import PATCH, Remedy
from mpsshim.patches.heal.trial import Fault, Question
from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import Args, Kwargs
from mpsshim.recording import checks, events, op_settings
from mpsshim.recording.formatting import place


class Healer:
    def __init__(self) -> None:
        self._patterns = Patterns()
        self._reported: set[tuple[str, Remedy | None, bool]] = set()

    def handle(self, proceed: Proceed, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Run an op with its remedy, if any. As the innermost handler, this calls the op itself."""
        pattern = self._patterns.of(op, args, kwargs)
        if pattern is None:
            return op(*args, **kwargs)
        if not pattern.count_call():
            try:
                if (remedy := pattern.remedy) is None:
                    return op(*args, **kwargs)
                with hidden():
                    copyable = aliases.merged(op, args, kwargs)
                if copyable is not None:
                    return remedy.call(op, *copyable)
            except Exception as error:
                may_have_written = operands.targets(op, args, kwargs) or operands.side_outputs(
                    op, args, kwargs
                )
                if may_have_written or not trial.may_repair(error):
                    raise
        return self._checked(pattern, op, args, kwargs)

    def _checked(self, pattern: Pattern, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        current = pattern.remedy or remedies.NONE
        with hidden():
            copyable = aliases.merged(op, args, kwargs) if pattern.can_be_judged else None
            question = None
            if copyable is not None and can_hold(copyable):
                question = _ask_cpu(Case.of(op, *copyable), pattern)
        if copyable is None or question is None:
            checks.count_unjudged(PATCH)
            if copyable is None or current is remedies.NONE:
                return op(*args, **kwargs)
            return current.call(op, *copyable)
        args, kwargs = copyable
        with hidden():
            on_scratch = [] if pattern.checks else probes.for_question(question)
            ladder = remedies.to_try(current, args, kwargs)
        if question.expected is not None:
            checks.count(pattern)
        elif not patterns.is_random(op, args, kwargs):
            checks.count_unjudged(PATCH)
        first: Fault | None = None
        for remedy in ladder:
            fault = next(filter(None, (trial.on_scratch(p, remedy) for p in on_scratch)), None)
            if fault is None:
                result, fault = trial.for_real(question, remedy, args, kwargs)
                if fault is None:
                    break
                trial.restore(question.case, args, kwargs)
            first = first or fault
            if fault.is_refusal and _mixes_devices(question.case):
                return current.call(op, args, kwargs)
        else:
            assert first is not None
            result = current.call(op, args, kwargs)  # an error that the CPU gives too ends here
            self._report(first, None, is_late=False)
            pattern.count_check()
            return result
        if first is not None:
            self._report(first, remedy, is_late=pattern.has_unchecked_calls)
            pattern.remedy = remedy
            self._patterns.check_all_again()  # a backward op may now get the CPU's saved values
        pattern.count_check()
        return result

    def _report(self, fault: Fault, remedy: Remedy | None, is_late: bool) -> None:
        """Record one finding for each op and remedy, however many of its patterns are faulty."""
        name = operands.name_of(fault.case.op)
        is_late = is_late and not fault.is_refusal
        if (name, remedy, is_late) in self._reported:
            return
        self._reported.add((name, remedy, is_late))
        found = f"{name} {fault.how}; inputs: {fault.case.describe_inputs()}"
        outcome = f"it now {remedy.words}" if remedy else "no remedy helped, so it stays wrong"
        if is_late:
            outcome += ", but earlier calls may have been wrong"
        if remedy and remedy.variable and forced.can_force(fault.case.name):
            advice = op_settings.advice(remedy.variable, name, "make the repair permanent")
        else:
            advice = "keep MPSSHIM_HEAL=1" if remedy else "run this program on the CPU"
        folder = settings.path("MPSSHIM_VERIFY_DIR") or settings.cache_folder() / "reproductions"
        with hidden():
            advice += reproduction.mention(fault.case, found, Path(folder), fault.size)
        message = "repaired" if remedy and not is_late else "wrong-result"
        what = f"{found}; {outcome}"
        event = events.record(PATCH, "finding", what, advice=advice, message=message)
        if settings.log_level() == "summary":  # `verbose` has printed it
            say(f"mpsshim heal: {place(event.site, event.user_site)}: {event.what}")


def _ask_cpu(case: Case, pattern: Pattern) -> Question | None:
    """The case with the CPU's answer; None if it refuses the call, or has no dense answer."""
    if not answers.has_one(case):
        return Question(case, None)
    try:
        expected = rerun.on_cpu(case)
        return Question(case, expected) if can_hold(expected) else None
    except NotImplementedError:
        warn(f"heal cannot check {operands.name_of(case.op)}: the CPU has no kernel for this call")
        pattern.count_check()
    except Exception:
        pass  # the program's own mistake, which the device is about to report
    return None


def _mixes_devices(case: Case) -> bool:
    """Whether the call is one that torch rightly refuses, and that `device_align` is for."""
    if case.name in ("copy_", "_to_copy"):
        return False
    indices = {id(t) for t in operands.tensors(case.named.get("indices"))}
    generator = case.named.get("generator")
    return (isinstance(generator, torch.Generator) and generator.device.type == "cpu") or any(
        operand.size and not operand.is_mps and key not in indices
        for key, operand in case.operands.items()
    )
