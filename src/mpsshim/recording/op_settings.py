"""The settings that avoid a faulty kernel, as a finding's advice gives them."""

import dataclasses
import re

from mpsshim.base import settings
from mpsshim.recording.events import Event

CPU_OPS = "MPSSHIM_CPU_OPS"
CONTIGUOUS_OPS = "MPSSHIM_CONTIGUOUS_OPS"

_SETTING = re.compile(rf"({CPU_OPS}|{CONTIGUOUS_OPS})=(\S+)")
_ADVICE = re.compile(rf"set (?:{_SETTING.pattern} )+")


def advice(variable: str, op: str, purpose: str) -> str:
    """Add the op to the variable, keeping those that it has."""
    names = dict.fromkeys([*settings.words(variable), op.removeprefix("aten::")])
    return f"set {variable}={','.join(names)} to {purpose}"


def named_in(found: list[Event]) -> dict[str, str]:
    """The settings that avoid all these findings."""
    return dict(pair for event in joined(found) for pair in _SETTING.findall(event.advice or ""))


def joined(found: list[Event]) -> list[Event]:
    """The events, each such advice now naming the ops of all, so that any one of them is enough."""
    names: dict[str, set[str]] = {}
    for event in found:
        if start := _ADVICE.match(event.advice or ""):
            for variable, ops in _SETTING.findall(start[0]):
                names.setdefault(variable, set()).update(ops.split(","))
    whole = "".join(f"{variable}={','.join(sorted(ops))} " for variable, ops in names.items())

    def completed(event: Event) -> Event:
        if not (event.advice and (start := _ADVICE.match(event.advice))):
            return event
        return dataclasses.replace(event, advice=f"set {whole}{event.advice[start.end() :]}")

    return list(map(completed, found))
