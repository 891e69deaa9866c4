"""Measure how far each quantity of a run's step is from the reference's."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from mpsshim.comparing import sketches
from mpsshim.comparing.records import OF_PARAMETERS, TURNS_KEPT, Key, Kind, Observation, Step

ALL_GRADIENTS: Key = ("gradient", "all", 0)
_NEGLIGIBLE = 1e-3  # a gradient this small beside the largest whole so far is measured against that


class Distance(NamedTuple):
    key: Key
    seen: Observation
    value: float  # relative; infinite for what one run lacks
    slack: float = 0.0  # the part of it that float32's storage accounts for


class Ruler:
    """Measures the steps of one run, in their order."""

    def __init__(self) -> None:
        self._pairing = Pairing()
        self._largest: dict[Kind, float] = dict.fromkeys(OF_PARAMETERS, 0.0)

    def measure(self, reference: Step, step: Step) -> tuple[Step, list[Distance]]:
        """The step with its parameters numbered as the reference's, and its distances."""
        for kind, largest in self._largest.items():
            self._largest[kind] = max(largest, _whole(reference, kind))
        step = self._pairing.in_terms_of(reference, step)
        return step, [*self._of_values(reference, step), *_of_course(reference, step)]

    def _of_values(self, reference: Step, step: Step) -> Iterator[Distance]:
        gradients = []
        for key, seen in reference.seen.items():
            kind, theirs = key[0], step.seen.get(key)
            if kind in ("output", "loss", "download"):
                # A library may make other calls on another device, which are not the same turns.
                is_in_step = reference.turns[key[:2]] == step.turns.get(key[:2])
                if theirs is None or not (is_in_step or (seen.is_users and key[2] < TURNS_KEPT)):
                    continue
            if theirs is None:
                if seen.sketch.norm or kind != "gradient":
                    yield Distance(key, seen, math.inf)
                continue
            gap = sketches.gap(seen.sketch, theirs.sketch)
            least = _NEGLIGIBLE * self._largest.get(kind, 0.0)
            size = max(seen.sketch.norm, theirs.sketch.norm, least)
            yield Distance(key, seen, _relative(gap, size), size and seen.slack / size)
            if kind == "gradient":
                gradients.append((gap, seen))
        if gradients:
            size = max(_whole(reference, "gradient"), _NEGLIGIBLE * self._largest["gradient"])
            gap = math.hypot(*(gap for gap, _ in gradients))
            yield Distance(ALL_GRADIENTS, gradients[0][1], _relative(gap, size))


def _of_course(reference: Step, step: Step) -> Iterator[Distance]:
    """Where the program took another course: other turns of its own lines, steps or results."""
    for (kind, subject, turn), seen in reference.seen.items():
        if (
            seen.is_users
            and not turn
            and reference.turns[kind, subject] != step.turns.get((kind, subject))
        ):
            yield Distance(("course", f"{kind} {subject}", 0), seen, math.inf)
    for key, seen in step.seen.items():
        if key not in reference.seen and key[0] == "result":
            yield Distance(key, seen, math.inf)
        elif key[0] == "update" and not reference.is_training:
            yield Distance(("course", "steps", 0), seen, math.inf)
            return


def _whole(step: Step, kind: Kind) -> float:
    return math.hypot(*(seen.sketch.norm for key, seen in step.seen.items() if key[0] == kind))


def _relative(gap: float, size: float) -> float:
    return gap / size if size else (math.inf if gap else 0.0)


class Pairing:
    """Finds each of a run's parameters among the reference's: Pyro steps them in any order."""

    def __init__(self) -> None:
        self._numbers: dict[int | str, int | str] = {}

    def in_terms_of(self, reference: Step, step: Step) -> Step:
        taken = set(self._numbers.values())
        free = [key[1] for key in reference.seen if key[0] == "parameter" and key[1] not in taken]
        for kind, number, _ in step.seen:
            if kind == "parameter" and number not in self._numbers and free:

                def cost(candidate: int | str, number: int | str = number) -> float:
                    return sum(
                        _unlikeness(
                            reference.seen.get((k, candidate, 0)), step.seen.get((k, number, 0))
                        )
                        for k in ("parameter", "gradient")
                    )

                is_plain = number in free and cost(number) < 1e-4
                self._numbers[number] = number if is_plain else min(free, key=cost)
                free.remove(self._numbers[number])
        seen = {
            (kind, self._numbers.get(of, "unpaired") if kind in OF_PARAMETERS else of, turn): value
            for (kind, of, turn), value in step.seen.items()
        }
        return dataclasses.replace(step, seen=seen)


def _unlikeness(first: Observation | None, second: Observation | None) -> float:
    """Between 0 and 10. Another shape rules a pair out, and another name nearly so."""
    if first is None or second is None:
        return 0.0 if first is second else 2.0
    if first.sketch.shape != second.sketch.shape:
        return 10.0
    size = max(first.sketch.norm, second.sketch.norm)
    is_misnamed = first.name != second.name and not first.name.startswith("parameter ")
    return min(_relative(sketches.gap(first.sketch, second.sketch), size), 2.0) + 3 * is_misnamed
