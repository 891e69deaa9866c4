"""Look at every op's results, and explain each NaN where it begins."""

import cmath
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from mpsshim.checking import patterns, rerun
from mpsshim.checking.case import INEXACT_DTYPES, Case, can_hold
from mpsshim.checking.patterns import FROM_DATA
from mpsshim.patches.verify import findings
from mpsshim.pytorch import internals, kernels, operands
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import Args, Kwargs
from mpsshim.recording import callsites
from mpsshim.recording.formatting import place

_COPIES = ("aten::_to_copy", "aten::copy_", "aten::clone")
Saved = dict[int, Tensor]  # by a tensor's id, its values from before the op wrote to it


class NanWatch:
    """Reports the first op that makes a NaN at once, and likewise each faulty kernel.

    Later NaNs are often harmless, as is one that came with the data or from an overflow that a
    gradient scaler expects. They are remembered, and reported if a parameter becomes NaN.
    """

    def __init__(self) -> None:
        self.expects_overflow = False
        self._reported: set[object] = set()
        self._held_back: list[Callable[[], None]] = []
        self._suspect: str | None = None
        self._is_explained = False  # a finding has named a source that may account for later NaNs

    def save_targets(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Saved:
        """Copy what the op is about to overwrite. The copies stay on the device: no wait."""
        return {id(t): t.clone() for t in operands.targets(op, args, kwargs) if _can_hold_nan(t)}

    def check(self, op: OpOverload, args: Args, kwargs: Kwargs, result: Any, saved: Saved) -> None:
        results = _results_of(op, args, kwargs, result)
        if saved:  # an op may write some tensors and return others
            results += [t for t in operands.tensors(result) if id(t) not in saved][:1]
        if has_nan(results):
            self._explain(op, args, kwargs, results, saved)

    def _explain(
        self, op: OpOverload, args: Args, kwargs: Kwargs, results: list[Tensor], saved: Saved
    ) -> None:
        given = list(operands.tensors((args, kwargs)))
        if not can_hold(given):
            return
        on_mps = any(t.is_mps for t in results)
        if not on_mps and any(t.is_mps for t in given):
            return  # a copy to the CPU, which may not have arrived yet
        before = operands.map_tensors(lambda t: saved.get(id(t), t), (args, kwargs))
        inputs = list(_read_values(op, *before))
        if not has_nan(inputs):
            self._report_source(op, before, inputs, on_mps)
        elif op is FROM_DATA or has_nan(v for v in inputs if _is_from_outside(v, on_mps)):
            self._suspect = f"the last NaN to be brought in came by {_call_at(op)}"
        if operands.name_of(op) in _COPIES:
            return  # a parameter may be moved before it is initialised
        is_unexplained = bool(self._suspect) or not self._is_explained
        if (is_unexplained or self._held_back) and has_nan(filter(_is_parameter, given)):
            while self._held_back:
                self._held_back.pop(0)()
            self._is_explained, suspect, self._suspect = True, self._suspect, None
            if is_unexplained and self._is_new("parameter"):
                findings.report_poisoned_parameter(suspect)

    def _report_source(
        self,
        op: OpOverload,
        before: tuple[Args, Kwargs],
        inputs: list[Any],
        on_mps: bool,
    ) -> None:
        is_finite = _is_finite([v for v in inputs if not isinstance(v, Tensor) or _can_hold_nan(v)])
        if not is_finite and self.expects_overflow:
            self._suspect = f"the last NaN was made from an infinity by {_call_at(op)}"
            return
        is_first, self._is_explained = not self._is_explained, True
        if not self._is_new((operands.name_of(op), callsites.locate(), is_finite)):
            return
        case = Case.of(op, *before)
        on_cpu = _rerun_has_nan(case, rerun.on_cpu) if on_mps else True
        in_float64 = _rerun_has_nan(case, rerun.in_float64)
        report = findings.nan_report(case, is_finite, on_cpu, in_float64)
        if is_first or on_cpu is False:
            report()
        else:
            self._held_back.append(report)

    def _is_new(self, finding: object) -> bool:
        is_new = finding not in self._reported
        self._reported.add(finding)
        return is_new


def has_nan(values: Iterable[Any]) -> bool:
    """Whether any of these tensors and numbers is or holds a NaN. It waits for the GPU once."""
    on_mps = []
    for value in values:
        if not isinstance(value, Tensor):
            if isinstance(value, (float, complex)) and cmath.isnan(value):
                return True
        elif _can_hold_nan(value):
            real = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
            found = real.isnan().any()
            if not found.is_cpu:
                on_mps.append(found)
            elif found:
                return True
    return bool(torch.stack(on_mps).any() if len(on_mps) > 1 else on_mps and on_mps[0])


def _rerun_has_nan(case: Case, run: Callable[[Case], list[Tensor] | None]) -> bool | None:
    """Whether a rerun gives a NaN; None if there can be none, or it would give other values."""
    if not patterns.can_rerun(case.op) or patterns.is_random(case.op, case.args, case.kwargs):
        return None
    try:
        results = run(case)
    except Exception:
        return None
    return None if results is None else has_nan(results)


def _results_of(op: OpOverload, args: Args, kwargs: Kwargs, result: Any) -> list[Tensor]:
    """What a call produced, less the later outputs of a forward op, which may be uninitialised."""
    produced = operands.targets(op, args, kwargs) or list(operands.tensors(result))
    schema = internals.schema_of(op)
    return produced[:1] if len(schema.returns) > 1 and "backward" not in schema.name else produced


def _is_finite(values: Iterable[Any]) -> bool:
    return all(
        bool(value.cpu().isfinite().all())
        if isinstance(value, Tensor)
        else not isinstance(value, float) or cmath.isfinite(value)
        for value in values
    )


def _can_hold_nan(t: Tensor) -> bool:
    """Whether to watch a tensor, also on the CPU, which computes exact float64 and prepares data."""
    return t.dtype in INEXACT_DTYPES and (t.is_mps or t.is_cpu) and operands.has_values(t)


def _is_from_outside(value: Any, on_mps: bool) -> bool:
    return not isinstance(value, Tensor) or (on_mps and value.is_cpu)


def _is_parameter(t: Tensor) -> bool:
    base = internals.base_of(t)
    return base.requires_grad and base.is_leaf


def _read_values(op: OpOverload, args: Args, kwargs: Kwargs) -> Iterator[Any]:
    """The tensors and numbers that a call reads, which its `out=` tensors are not."""
    read = kernels.input_names(op)
    for value in (*args, *(v for name, v in kwargs.items() if name in read)):
        yield from value if isinstance(value, (list, tuple)) else (value,)


def _call_at(op: OpOverload) -> str:
    return f"{operands.name_of(op)} at {place(*(f'{f}:{n}' for f, n in callsites.locate()))}"
