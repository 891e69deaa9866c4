"""Decide whether the device's answer disagrees with the CPU's, or is only rounded differently."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from mpsshim.checking import answers, rerun
from mpsshim.checking.case import Case
from mpsshim.dtypes.request import double_of
from mpsshim.pytorch import operands


class _Precision(NamedTuple):
    tolerance: float  # relative to a result's size
    noise: float  # in the inputs, which rounding within the kernel may amount to


_PRECISIONS = {torch.float16: _Precision(1e-2, 2e-3), torch.bfloat16: _Precision(3e-2, 1.6e-2)}
_FLOAT32 = _Precision(2e-4, 8e-6)
_NOISY_RUNS = 3


class Disagreement(NamedTuple):
    how: str
    error: float = 0  # the largest finite difference


def find(case: Case, actual: list[Tensor], expected: list[Tensor]) -> Disagreement | None:
    """How two answers to a case differ by more than rounding, if they do."""
    are_gradients = "output_mask" in case.named  # each of which was asked for
    if are_gradients and len(actual) < len(expected):
        return Disagreement(f"{len(actual)} gradients against {len(expected)}")
    has_by_products = not (are_gradients or case.name.startswith("_foreach"))
    if len(actual) != len(expected):
        return None  # a backend may leave out an optional result
    judge = _Judge(case)
    for index, (mine, theirs) in enumerate(zip(actual, expected, strict=True)):
        if index and mine.shape != theirs.shape and mine.numel() == theirs.numel():
            mine = mine.reshape(theirs.shape)
        elif index and mine.shape != theirs.shape and has_by_products:
            continue  # each backend keeps its own
        elif mine.shape != theirs.shape:
            return Disagreement(f"shape {list(mine.shape)} against {list(theirs.shape)}")
        elif not index and mine.dtype != theirs.dtype:
            return Disagreement(f"{mine.dtype} against {theirs.dtype}")
        if mine.dtype == theirs.dtype and mine.equal(theirs):
            continue
        if (wrong := judge.wrong_values(index, mine, theirs)).any():
            return _described(mine[wrong], theirs[wrong], wrong.numel())
    return None


def _described(mine: Tensor, theirs: Tensor, total: int) -> Disagreement:
    first = f"{mine[0].item():.8g} against {theirs[0].item():.8g}"
    error = _finite(mine.to(torch.complex128) - theirs.to(torch.complex128)).max().item()
    return Disagreement(f"{mine.numel()} of {total} values differ, the first {first}", error)


class _Judge:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._is_pointwise = torch.Tag.pointwise in case.op.tags
        self._in_float64 = functools.cache(functools.partial(rerun.in_float64, case))
        is_in_place = case.name.endswith("_")
        self._before = answers.written(case, case.args, case.kwargs) if is_in_place else []

    def wrong_values(self, index: int, actual: Tensor, expected: Tensor) -> Tensor:
        if not operands.is_inexact(expected):
            return actual != expected
        before = self._before[index] if index < len(self._before) else None
        if before is not None and before.shape != expected.shape:
            before = None
        precision = self._precision(expected.dtype)
        a, b = (t.to(double_of(expected.dtype)) for t in (actual, expected))
        allowed = self._allowed(b, before, precision) + torch.finfo(expected.dtype).tiny
        wrong = _is_beyond(a, b, allowed)
        if wrong.any() and (exact := self._in_float64()) and _fits(exact, index, b):
            allowed = allowed + self._uncertainty(index, b, exact[index], precision)
            wrong = _is_beyond(a, b, allowed) & _is_beyond(a, exact[index], allowed)
        if before is not None and _was_not_written(actual, expected, before):
            return wrong | (actual != expected)
        return wrong

    def _precision(self, dtype: torch.dtype) -> _Precision:
        """The precision of the coarsest dtype in the call."""
        given = (operand.memory.dtype for operand in self._case.operands.values())
        return max(_PRECISIONS.get(each, _FLOAT32) for each in (dtype, *given))

    def _allowed(self, expected: Tensor, before: Tensor | None, precision: _Precision) -> Tensor:
        """The error that is plainly rounding. It follows the values' scale, however small."""
        size = _finite(expected)
        floor = 1e-2 * size.max().clamp(max=1) if self._is_pointwise else size.mean()
        allowed = precision.tolerance * (size + floor)
        if before is None:
            return allowed
        update = _finite(expected - before).max()  # an optimizer's is far smaller than its target
        return allowed.minimum(10 * precision.tolerance * update + precision.noise * size)

    def _uncertainty(
        self, index: int, expected: Tensor, exact: Tensor, precision: _Precision
    ) -> Tensor:
        """What cancellation or bad conditioning makes of rounding: the CPU's own error, and how far
        the exact answer moves when the inputs do."""
        found = 4 * _finite(expected - exact)
        for seed in range(_NOISY_RUNS):
            moved = self._in_float64(precision.noise, seed)
            if moved and _fits(moved, index, exact):
                found = found.maximum(_finite(moved[index] - exact))
        return found if self._is_pointwise else found.max()


def _fits(answer: list[Tensor], index: int, like: Tensor) -> bool:
    return index < len(answer) and answer[index].shape == like.shape


def _finite(t: Tensor) -> Tensor:
    return t.abs().nan_to_num(0, 0, 0)


def _is_beyond(a: Tensor, b: Tensor, allowed: Tensor) -> Tensor:
    return ~(((a - b).abs() <= allowed) | (a == b) | (a.isnan() & b.isnan()))


def _was_not_written(actual: Tensor, expected: Tensor, before: Tensor) -> bool:
    """Whether a target is as it was, although the CPU moved most of it by more than one rounding."""
    moved = (expected - before).abs() > 2 * torch.finfo(expected.dtype).eps * before.abs()
    return actual.equal(before) and bool(2 * moved.sum() > moved.numel())
