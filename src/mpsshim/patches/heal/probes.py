"""Choose the calls to try on scratch memory, with values that show what the real ones would hide."""

import contextlib

import torch

from mpsshim.checking import rerun
from mpsshim.checking.case import Case
from mpsshim.patches.heal.trial import Question
from mpsshim.pytorch import operands

# These add an update to their first operand. Each may also have a `_foreach_` before its name.
_ACCUMULATE = {
    *("add_", "sub_", "addcmul", "addcmul_", "addcdiv", "addcdiv_", "lerp", "lerp_"),
    *("addmm", "addmm_", "addmv", "addmv_", "addbmm", "addbmm_", "baddbmm", "baddbmm_"),
    *("index_add", "index_add_", "scatter_add", "scatter_add_"),
    *("_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_"),
}


def for_question(question: Question) -> list[Question]:
    """What to try before the real call. A random op is not tried, since that would use up numbers."""
    if question.expected is None:
        return []
    found = [_varied(question)]
    if bare := _update_alone(found[0].case):
        with contextlib.suppress(Exception):
            found.append(Question(bare, rerun.on_cpu(bare)))
    return found


def _varied(question: Question) -> Question:
    """The question with random values in place of those on which a wrong kernel is right."""
    for answer in (question.expected or [], []):  # wide values first, unless they leave the domain
        varied = question.case.varied(answer)
        if varied is question.case:
            break
        with contextlib.suppress(Exception):
            expected = rerun.on_cpu(varied)
            if not answer or not any(t.isnan().any() for t in expected):
                return Question(varied, expected)
    return question


def _update_alone(case: Case) -> Case | None:
    """The case with zeros for what an update is added to; None if it is no such float32 call.

    An optimizer's update is so much smaller than its target that a fault of 0.1% in it is lost in the
    rounding of their sum. Added to zeros, the update keeps all its digits.
    """
    targets = {id(t) for t in operands.tensors(case.args[:1]) if t.dtype is torch.float32}
    if not targets or case.name.removeprefix("_foreach_") not in _ACCUMULATE:
        return None
    changed = {
        key: operand._replace(memory=torch.zeros_like(operand.memory))
        if key in targets
        else operand
        for key, operand in case.operands.items()
    }
    views = {key: operand.view(operand.memory) for key, operand in changed.items()}
    args, kwargs = operands.map_tensors(lambda t: views[id(t)], (case.args, case.kwargs))
    return Case(case.op, args, kwargs, {id(views[key]): changed[key] for key in changed})
