"""Tell the user what `verify` found."""

import functools
from collections.abc import Callable
from pathlib import Path

from mpsshim.base import settings
from mpsshim.base.stderr import say
from mpsshim.checking import reproduction
from mpsshim.checking.case import Case
from mpsshim.checking.comparison import Disagreement
from mpsshim.pytorch import operands
from mpsshim.recording import callsites, events, op_settings
from mpsshim.recording.callsites import Sites
from mpsshim.recording.formatting import place

_KEEP_FLOAT64 = (
    "keep float64 with MPSSHIM_FLOAT64=exact, or compute this part under @mpsshim.float64_on_cpu"
)


def report_disagreement(case: Case, found: Disagreement) -> None:
    verdict = f"disagrees with the CPU, so this is a kernel bug ({found.how})"
    _report(case, verdict, _avoidance(case), "wrong-result", error=found.error)


def nan_report(
    case: Case, is_finite: bool, on_cpu: bool | None, in_float64: bool | None
) -> Callable[[], None]:
    """What reports a NaN at the present line, whenever it is called.

    `on_cpu` and `in_float64` say whether a rerun gave a NaN; None if there was no rerun.
    """
    made = f"turned {'finite' if is_finite else 'infinite'} inputs into NaN"
    if on_cpu is False:
        verdict, advice = f"{made}; the CPU does not, so this is a kernel bug", _avoidance(case)
    elif not is_finite:
        advice = "look for an earlier overflow, division by zero or mask of infinities"
        verdict = made
        advice += f"; if a float64 value overflowed as float32, {_KEEP_FLOAT64}"
    elif on_cpu is None:
        verdict, advice = f"{made}; it cannot be run again on the CPU", "check the op's inputs"
    elif in_float64 is False:
        verdict = f"{made}; the CPU does too but float64 would not: lost precision"
        advice = _KEEP_FLOAT64
    else:
        too = ", in float64 too" if in_float64 else ""
        verdict = f"{made}; so does the CPU{too}: the program's own maths"
        advice = "check that the inputs are in the op's domain"
    message = "wrong-result" if on_cpu is False else "nan"
    return functools.partial(_report, case, verdict, advice, message, callsites.locate())


def report_poisoned_parameter(suspect: str | None) -> None:
    source = suspect or "no op that was watched made it"
    advice = "check the data, the checkpoint and the loss for NaN"
    _tell(f"a parameter holds NaN; {source}", advice, "nan")


def _avoidance(case: Case) -> str:
    return op_settings.advice(op_settings.CPU_OPS, operands.name_of(case.op), "avoid this kernel")


def _report(
    case: Case,
    verdict: str,
    advice: str,
    message: str,
    sites: Sites | None = None,
    error: float = 0,
) -> None:
    what = f"{operands.name_of(case.op)} {verdict}; inputs: {case.describe_inputs()}"
    if folder := settings.path("MPSSHIM_VERIFY_DIR"):
        advice += reproduction.mention(case, what, Path(folder), error)
    _tell(what, advice, message, sites)


def _tell(what: str, advice: str, message: str, sites: Sites | None = None) -> None:
    event = events.record("verify", "finding", what, advice=advice, message=message, sites=sites)
    if settings.log_level() == "summary":  # `verbose` has printed it
        say(f"mpsshim verify: {place(event.site, event.user_site)}: {what}; {advice}")
