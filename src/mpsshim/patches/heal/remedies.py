"""The ways to make a call, the cheapest first."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mpsshim.ops import contiguous, cpu_fallback, cpu_forms
from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import Args, Kwargs
from mpsshim.recording import events, op_settings

PATCH = "heal"


class Remedy(NamedTuple):
    call: Callable[[OpOverload, Args, Kwargs], Any]
    words: str = ""
    variable: str = ""  # the one that makes it permanent


def _with_contiguous_operands(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    result = contiguous.keeping_layout(op, args, kwargs)
    what = f"{operands.name_of(op)} was given contiguous operands (its kernel is faulty)"
    events.record(PATCH, "workaround", what, nbytes=operands.nbytes(result))
    return result


def _on_cpu(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    return cpu_fallback.on_cpu(cpu_forms.of(op), args, kwargs, PATCH, "its kernel is faulty")


NONE = Remedy(lambda op, args, kwargs: op(*args, **kwargs))
CONTIGUOUS = Remedy(
    _with_contiguous_operands, "gets contiguous operands", op_settings.CONTIGUOUS_OPS
)
CPU = Remedy(_on_cpu, "runs on the CPU", op_settings.CPU_OPS)


def to_try(current: Remedy, args: Args, kwargs: Kwargs) -> list[Remedy]:
    """The remedy in use, and then the dearer ones that would change this call."""
    ladder = [NONE, CONTIGUOUS, CPU]
    dearer = ladder[ladder.index(current) + 1 :]
    is_plain = contiguous.are_plain(args, kwargs)
    return [current, *(r for r in dearer if not (r is CONTIGUOUS and is_plain))]
