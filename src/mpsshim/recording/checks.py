"""Count the calls that `heal` has compared with the CPU, as notes, which add up across processes."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from mpsshim.recording import events
from mpsshim.recording.events import Event

PATCH = "heal"
FIRST_OF_KIND = "the first call of a kind was compared with the CPU"
LATER_CALL = "a later call was compared with the CPU"

_kinds: set[Hashable] = set()


class Totals(NamedTuple):
    calls: int
    kinds: int


def count(kind: Hashable) -> None:
    what = LATER_CALL if kind in _kinds else FIRST_OF_KIND
    _kinds.add(kind)
    events.record(PATCH, "note", what, message="checked")


def totals(found: Iterable[Event]) -> Totals:
    notes = [event for event in found if event.what in (FIRST_OF_KIND, LATER_CALL)]
    kinds = sum(event.count for event in notes if event.what == FIRST_OF_KIND)
    return Totals(sum(event.count for event in notes), kinds)


def describe(found: list[Event]) -> str:
    """What was checked and with what outcome; empty if nothing was."""
    calls, kinds = totals(found)
    if not calls:
        return ""
    faults = {event.what for event in found if (event.patch, event.kind) == (PATCH, "finding")}
    outcome = _counted(len(faults), "fault") if faults else "no fault"
    compared = f"{_counted(calls, 'call')} of {_counted(kinds, 'kind')}"
    return f"heal compared {compared} with the CPU, and found {outcome}"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


events.on_clear.append(_kinds.clear)
