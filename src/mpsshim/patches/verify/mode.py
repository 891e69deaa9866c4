"""The dispatch mode: it looks for a NaN after every op, and repeats sampled ones on the CPU."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from mpsshim.patches.verify import comparison, findings, rerun
from mpsshim.patches.verify.nans import FROM_DATA, NanWatch
from mpsshim.patches.verify.sampling import Sampler, can_check, computes_values
from mpsshim.pytorch import internals, operands
from mpsshim.pytorch.internals import LightDispatchMode, OpOverload
from mpsshim.pytorch.operands import CPU, Args, Kwargs


class _ThreadState(threading.local):
    is_paused = False


class Verifier(LightDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.active = True
        self.nans = NanWatch()
        self._sampler = Sampler()
        self._disagreed: set[str] = set()
        self._thread = _ThreadState()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise `torch.compile` gives up while this mode is on

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function under this mode, in a thread or a branch that has not inherited it."""
        internals.push_mode(self)
        try:
            with self.paused(False):
                return function(*args, **kwargs)
        finally:
            if internals.current_mode() is self:
                internals.pop_mode(None)

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        """Let this thread's ops through unchecked."""
        before, self._thread.is_paused = self._thread.is_paused, is_paused
        try:
            yield
        finally:
            self._thread.is_paused = before

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_watching = self.active and not self._thread.is_paused and not types
        if not (is_watching and (computes_values(op) or op is FROM_DATA)):
            return op(*args, **kwargs)
        # The checks are hidden from other modes and from tensor subclasses.
        with internals.without_torch_function(), internals.without_dispatch_modes():
            case = self._sample(op, args, kwargs)
            saved = self.nans.save_targets(op, args, kwargs)
        result = op(*args, **kwargs)
        with internals.without_torch_function(), internals.without_dispatch_modes():
            self.nans.check(op, args, kwargs, result, saved)
            if case is not None:
                self._compare(case, comparison.results_of(op, args, kwargs, result))
        return result

    def _sample(self, op: OpOverload, args: Args, kwargs: Kwargs) -> findings.Case | None:
        """A copy of the inputs, if this call is one to compare."""
        if op is FROM_DATA or not (can_check(op) and self._sampler.wants(op, args)):
            return None
        found = list(operands.tensors((args, kwargs)))
        if not (any(t.is_mps for t in found) and all(map(operands.has_values, found))):
            return None
        if operands.name_of(op) in self._disagreed or not comparison.is_comparable(op):
            return None
        args, kwargs = operands.map_tensors(lambda t: t.detach().to(CPU, copy=True), (args, kwargs))
        return findings.Case(op, args, kwargs, [t.stride() for t in found])

    def _compare(self, case: findings.Case, results: list[Tensor]) -> None:
        op = case.op
        expected = rerun.on_cpu(op, case.args, case.kwargs)
        if expected is None or len(results) != len(expected):
            return
        if not all(map(operands.has_values, results)):
            return
        for index, (result, theirs) in enumerate(zip(results, expected, strict=True)):
            mine = result.detach().cpu()
            if comparison.difference(op, mine, theirs, None):
                exact = rerun.on_cpu(op, case.args, case.kwargs, wide=True)
                if how := comparison.difference(op, mine, theirs, exact[index] if exact else None):
                    self._disagreed.add(operands.name_of(op))
                    findings.report_disagreement(case, how)
                    return
