"""Look for a NaN after every op, and repeat sampled ones on the CPU."""

from typing import Any

from mpsshim.checking import answers, comparison, rerun
from mpsshim.checking.case import Case, can_hold
from mpsshim.checking.mode import Proceed, hidden
from mpsshim.checking.patterns import Patterns
from mpsshim.patches.verify import findings
from mpsshim.patches.verify.nans import NanWatch
from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import Args, Kwargs


class Verifier:
    def __init__(self) -> None:
        self.nans = NanWatch()
        self._patterns = Patterns()
        self._disagreed: set[str] = set()

    def handle(self, proceed: Proceed, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        with hidden():
            case = self._sample(op, args, kwargs)
            saved = self.nans.save_targets(op, args, kwargs)
        result = proceed(op, args, kwargs)
        with hidden():
            self.nans.check(op, args, kwargs, result, saved)
            if case is not None and can_hold(result):
                self._compare(case, args, kwargs, result)
        return result

    def _sample(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Case | None:
        """A copy of the call, if it is one to compare."""
        pattern = self._patterns.of(op, args, kwargs)
        if pattern is None or not pattern.count_call() or operands.name_of(op) in self._disagreed:
            return None
        if not can_hold((args, kwargs)):
            return None
        pattern.count_check()
        case = Case.of(op, args, kwargs)
        return case if answers.has_one(case) else None

    def _compare(self, case: Case, args: Args, kwargs: Kwargs, result: Any) -> None:
        try:
            expected = rerun.on_cpu(case)
        except Exception:
            return
        if found := comparison.find(case, answers.of(case, args, kwargs, result), expected):
            self._disagreed.add(operands.name_of(case.op))
            findings.report_disagreement(case, found)
