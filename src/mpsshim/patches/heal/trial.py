"""Make one call with one remedy, and say what was wrong with the outcome."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsshim.base.exceptions import StrictError
from mpsshim.checking import answers, comparison, draws, patterns, rerun, transfers
from mpsshim.checking.case import Case, Operand, can_hold
from mpsshim.checking.mode import hidden
from mpsshim.checking.transfers import unexpanded
from mpsshim.dtypes import policy
from mpsshim.patches.heal.remedies import Remedy
from mpsshim.pytorch import errors, operands
from mpsshim.pytorch.operands import CPU, MPS, Args, Kwargs


class Question(NamedTuple):
    """A case with the CPU's answer, which is None if another would be as right."""

    case: Case
    expected: list[Tensor] | None


class Fault(NamedTuple):
    case: Case
    how: str
    size: float = 0
    is_refusal: bool = False


def may_repair(error: Exception) -> bool:
    """Whether the error is heal's to repair. A dtype that MPS lacks is for the float64 mode."""
    return not (
        isinstance(error, StrictError)
        or errors.is_device_failure(error)
        or policy.is_refusal(error)
    )


def on_scratch(question: Question, remedy: Remedy) -> Fault | None:
    """Try the call on copies, where a kernel that writes outside its target is seen and harmless."""
    case = question.case
    with hidden():
        args, kwargs, memories = case.arguments(_upload)
        _, fault = rerun.quietly(lambda: for_real(question, remedy, args, kwargs))
        return fault or _stray_write(case, memories)


def for_real(
    question: Question, remedy: Remedy, args: Args, kwargs: Kwargs
) -> tuple[Any, Fault | None]:
    """The call's result, and its fault if it has one."""
    case, expected = question
    marked = _mark_random_fill(case, args)
    try:
        result = remedy.call(case.op, args, kwargs)
    except Exception as error:
        if not may_repair(error):
            raise
        message = str(error).strip().partition("\n")[0]
        return None, Fault(
            case, f"refused a call that the CPU accepts ({message})", is_refusal=True
        )
    with hidden():
        if marked is not None and marked.isnan().any() and not draws.may_be_nan(case):
            return result, Fault(Case.of(case.op, args, kwargs), "left its target unwritten")
        if not can_hold(result):
            return result, None
        if _is_misplaced(result, kwargs):
            return result, Fault(case, "left its result on the wrong device")
        if expected is None:
            is_wrong = rerun.quietly(lambda: draws.are_implausible(case, result))
            return result, Fault(case, "drew from the wrong distribution") if is_wrong else None
        found = comparison.find(case, answers.of(case, args, kwargs, result), expected)
    return result, found and Fault(case, f"disagreed with the CPU ({found.how})", found.error)


def restore(case: Case, args: Args, kwargs: Kwargs) -> None:
    """Undo what a faulty call wrote, so that an in-place op is never applied twice."""
    with hidden():
        saved = answers.written(case, case.args, case.kwargs)
        for target, before in zip(answers.written(case, args, kwargs), saved, strict=True):
            if target.shape == before.shape:  # otherwise it is an `out=` that has been resized
                transfers.write(target, before)


def _is_misplaced(result: Any, kwargs: Kwargs) -> bool:
    return isinstance(result, Tensor) and result.is_mps and kwargs.get("device") == CPU


def _upload(operand: Operand) -> Tensor:
    return operand.memory.to(MPS if operand.is_mps else CPU, copy=True)


def _mark_random_fill(case: Case, args: Args) -> Tensor | None:
    """Put NaN in the target of a fill such as `normal_`: its values can be checked no other way."""
    reads_none = len(list(operands.tensors((case.args, case.kwargs)))) == 1
    is_fill = case.name.endswith("_") and reads_none and "dropout" not in case.name
    if not (is_fill and patterns.is_random(case.op, case.args, case.kwargs)):
        return None
    if case.name == "rrelu_" or not args[0].is_floating_point():  # the former reads its target
        return None
    with hidden():
        target: Tensor = unexpanded(args[0]).fill_(torch.nan)
    return target


def _stray_write(case: Case, memories: list[Tensor]) -> Fault | None:
    written = {id(t) for t in answers.written(case, case.args, case.kwargs)}
    for (key, operand), memory in zip(case.operands.items(), memories, strict=True):
        after, before = memory.cpu(), operand.memory
        if key in written:
            if not operand.view(before).numel():
                continue  # an `out=` that the op resizes
            unexpanded(operand.view(after)).copy_(unexpanded(operand.view(before)))
        if not after.view(torch.uint8).equal(before.view(torch.uint8)):
            return Fault(case, "wrote to memory that was not its target")
    return None
