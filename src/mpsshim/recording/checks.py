"""Count the calls that were compared with the CPU or could not be, as notes, which add up."""

import collections
from collections.abc import Hashable
from typing import NamedTuple

from mpsshim.recording import events
from mpsshim.recording.events import Event

PATCH = "heal"
FIRST_OF_KIND = "the first call of a kind was compared with the CPU"
LATER_CALL = "a later call was compared with the CPU"
UNJUDGED = "a call that could not be compared with the CPU was passed through"

_kinds: set[Hashable] = set()


class Totals(NamedTuple):
    calls: int
    kinds: int
    unjudged: int


def count(kind: Hashable) -> None:
    what = LATER_CALL if kind in _kinds else FIRST_OF_KIND
    _kinds.add(kind)
    events.record(PATCH, "note", what, message="checked")


def count_unjudged(patch: str) -> None:
    events.record(patch, "note", UNJUDGED, message="checked")


def totals(found: list[Event]) -> Totals:
    notes = [event for event in found if event.what in (FIRST_OF_KIND, LATER_CALL)]
    kinds = sum(event.count for event in notes if event.what == FIRST_OF_KIND)
    by_patch = collections.Counter[str]()  # with both patches on, each meets the same calls
    for event in found:
        by_patch[event.patch] += event.count if event.what == UNJUDGED else 0
    return Totals(sum(event.count for event in notes), kinds, max(by_patch.values(), default=0))


def describe(found: list[Event]) -> str:
    """What was checked and with what outcome; empty if nothing was."""
    calls, kinds, unjudged = totals(found)
    passed = f"{_counted(unjudged, 'call')} could not be judged, and ran unchecked"
    if not calls:
        return passed if unjudged else ""
    faults = {event.what for event in found if (event.patch, event.kind) == (PATCH, "finding")}
    outcome = _counted(len(faults), "fault") if faults else "no fault"
    compared = f"{_counted(calls, 'call')} of {_counted(kinds, 'kind')}"
    said = f"heal compared {compared} with the CPU, and found {outcome}"
    return f"{said}; {passed}" if unjudged else said


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


events.on_clear.append(_kinds.clear)
