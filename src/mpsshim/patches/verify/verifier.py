"""Look for a NaN after every op, and repeat sampled ones on the CPU."""

from typing import Any

import torch

from mpsshim.checking import aliases, answers, comparison, install, rerun
from mpsshim.checking.case import Case, can_hold
from mpsshim.checking.mode import Proceed, hidden
from mpsshim.checking.patterns import Patterns, is_random
from mpsshim.patches.verify import findings
from mpsshim.patches.verify.nans import NanWatch
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import Args, Kwargs
from mpsshim.recording import checks


class Verifier:
    def __init__(self) -> None:
        self._nans = NanWatch()
        self._patterns = Patterns()
        self._disagreed: set[str] = set()

    def install(self, edits: Edits) -> None:
        install.watch(edits, self._handle)
        edits.wrap(torch.amp.GradScaler, "scale", self._scale)

    def _scale(self, scale: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Expect overflow, which a gradient scaler causes on purpose, skipping those steps."""
        if scaler.is_enabled():
            self._nans.expects_overflow = True
        return scale(scaler, *args, **kwargs)

    def _handle(self, proceed: Proceed, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        with hidden():
            case, checked = self._sample(op, args, kwargs) or (None, (args, kwargs))
            saved = self._nans.save_targets(op, args, kwargs)
        result = proceed(op, args, kwargs)
        with hidden():
            self._nans.check(op, args, kwargs, result, saved)
            if case is not None and can_hold(result):
                self._compare(case, *checked, result)
        return result

    def _sample(
        self, op: OpOverload, args: Args, kwargs: Kwargs
    ) -> tuple[Case, tuple[Args, Kwargs]] | None:
        """A copy of the call, if it is one to compare, and the arguments that were copied."""
        pattern = self._patterns.of(op, args, kwargs)
        if pattern is None or not pattern.count_call() or operands.name_of(op) in self._disagreed:
            return None
        can_copy = pattern.can_be_judged and can_hold((args, kwargs))
        if not can_copy or (copyable := aliases.merged(op, args, kwargs)) is None:
            checks.count_unjudged("verify")
            return None
        pattern.count_check()
        if answers.has_one(case := Case.of(op, *copyable)):
            return case, copyable
        if not is_random(op, args, kwargs):
            checks.count_unjudged("verify")
        return None

    def _compare(self, case: Case, args: Args, kwargs: Kwargs, result: Any) -> None:
        try:
            expected = rerun.on_cpu(case)
        except Exception:
            return checks.count_unjudged("verify")
        if found := comparison.find(case, answers.of(case, args, kwargs, result), expected):
            self._disagreed.add(operands.name_of(case.op))
            findings.report_disagreement(case, found)
