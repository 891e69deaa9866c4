"""Measure how far one run is from the reference, against how far rounding alone carries others.

Training magnifies rounding, so no fixed tolerance will do. Each quantity has a band: the furthest
that a noisy reference has been from the reference, in this step or an earlier one.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpsshim.comparing import sketches
from mpsshim.comparing.records import OF_PARAMETERS, Key, Kind, Observation, Run, Step

MARGIN = 20  # how far outside its band a quantity must be
FLOOR = 3e-5  # a smaller relative distance is never a difference
HIDDEN = 1 / MARGIN  # in a band this wide, nothing can be seen
_NO_DIGIT = 0.1  # a distance that is no agreement, even inside the margin
_NEGLIGIBLE = 1e-3  # a gradient that is this small beside the whole is measured against that
_MOST_POINTS = 400


class Point(NamedTuple):
    """One step's relative distances: of all the gradients together, or else of the worst value."""

    step: int
    distance: float
    band: float


class Difference(NamedTuple):
    step: int | None  # None outside training
    kind: Kind
    name: str
    site: str
    distance: float
    band: float
    others: int  # how many other quantities differ in that step


@dataclasses.dataclass
class Judgement:
    difference: Difference | None = None
    points: list[Point] = dataclasses.field(default_factory=list)  # thinned out in a long run
    steps: int = 0  # of training, that were compared
    values: int = 0
    worst: float = 0.0
    hidden_from: int | None = None  # the step from which rounding hides everything
    hidden: dict[str, None] = dataclasses.field(default_factory=dict)  # values outside training
    widest_band: float = 0.0  # but for parameters, whose smallest updates are mere rounding
    saw_gpu: bool = False
    trained_on_gpu: bool = False


def judge(reference: Run, tried: Run, noisy: Sequence[Run]) -> Judgement:
    found, bands = Judgement(), dict[object, float]()
    runs = (tried, *noisy)
    pairings = [_Pairing() for _ in runs]
    for step, *others in itertools.zip_longest(reference.steps(), *(run.steps() for run in runs)):
        if step is None or (others[0] is None and (tried.error or tried.was_stopped)):
            break
        paired = [
            p.in_terms_of(step, s) if s else None for p, s in zip(pairings, others, strict=True)
        ]
        own = paired[0] or Step(step.number)
        if tried.error and not own.is_training:  # it crashed in this step
            step = dataclasses.replace(
                step, seen={k: v for k, v in step.seen.items() if k in own.seen}
            )
        for run, other in zip(noisy, paired[1:], strict=True):
            if other is not None or not (run.error or run.was_stopped):
                for key, distance in _distances(step, other or Step(step.number)):
                    bands[key[:2]] = max(bands.get(key[:2], 0.0), distance)
            elif run.error:  # rounding alone can crash this program
                found.hidden_from = found.hidden_from or step.number
        _judge_step(found, step, own, bands)
        if found.difference:
            break
    return found


def unsteadiness(reference: Run, again: Run, gpu: Run) -> Difference | None:
    """Where two plain CPU runs part by a jump. Threads that sum in another order part gradually."""
    pairing, so_far = _Pairing(), 0.0
    for step, other, own in zip(reference.steps(), again.steps(), gpu.steps(), strict=False):
        in_step = 0.0
        for key, distance in _distances(step, pairing.in_terms_of(step, other)):
            is_cpus_own = key[0] == "download" and not (key in own.seen and own.seen[key].on_gpu)
            if key == _ALL_GRADIENTS or is_cpus_own:
                continue
            if not so_far and distance > FLOOR and key[0] not in ("update", "parameter"):
                seen, number = step.seen[key], step.number if step.is_training else None
                return Difference(number, key[0], seen.name, seen.site, distance, 0.0, 0)
            in_step = max(in_step, distance)
        so_far = max(so_far, in_step)
    return None


def _judge_step(found: Judgement, step: Step, own: Step, bands: dict[object, float]) -> None:
    distances = dict(_distances(step, own))
    whole = distances.pop(_ALL_GRADIENTS, None)
    whole_band = bands.get(_ALL_GRADIENTS[:2], 0.0)
    found.saw_gpu |= any(seen.on_gpu for seen in own.seen.values())
    found.trained_on_gpu |= (
        any(s.on_gpu for k, s in own.seen.items() if k[0] != "download") and own.is_training
    )
    is_lost = whole is not None and _NO_DIGIT < whole <= MARGIN * whole_band
    if found.hidden_from is None and (whole_band > HIDDEN or is_lost):
        found.hidden_from = step.number
    found.widest_band = max(found.widest_band, whole_band)
    offenders, visible = [], []
    for key, distance in distances.items():
        kind, band, seen = key[0], bands.get(key[:2], 0.0), step.seen[key]
        is_from_gpu = key in own.seen and own.seen[key].on_gpu
        if (found.hidden_from and kind != "result") or (kind == "download" and not is_from_gpu):
            continue
        if kind not in OF_PARAMETERS:
            found.widest_band = max(found.widest_band, band)
        if distance > max(MARGIN * band, FLOOR):
            number = step.number if step.is_training else None
            offenders.append(Difference(number, kind, seen.name, seen.site, distance, band, 0))
        if band <= HIDDEN and distance <= _NO_DIGIT and seen.sketch.has_numbers:
            visible.append(Point(step.number, distance, band))
        elif kind == "result":
            found.hidden[seen.name] = None
    if offenders:
        found.difference = _earliest(offenders)._replace(others=len(offenders) - 1)
    found.values += len(visible)
    if whole is not None or visible:
        point = max(visible) if whole is None else Point(step.number, whole, whole_band)
        _add_point(found.points, point)
        if visible:
            found.worst = max(found.worst, point.distance)
            found.steps += step.is_training and not found.hidden_from


def _earliest(offenders: list[Difference]) -> Difference:
    """The nearest to the cause. Backward runs from the last layer, so that is the last gradient."""
    first = offenders[0]
    return [o for o in offenders if o.kind == "gradient"][-1] if first.kind == "gradient" else first


def _add_point(points: list[Point], point: Point) -> None:
    if len(points) == _MOST_POINTS:  # keep the worse of each pair, and the first as it is
        pairs = itertools.zip_longest(points[1::2], points[2::2], fillvalue=points[-1])
        points[1:] = [max(pair, key=lambda p: p.distance) for pair in pairs]
    points.append(point)


_ALL_GRADIENTS: Key = ("gradient", "all", 0)


def _distances(reference: Step, other: Step) -> Iterator[tuple[Key, float]]:
    """The relative distance of each quantity that both runs have, or that both must have."""
    wholes = {
        kind: math.hypot(
            *(seen.sketch.norm for key, seen in reference.seen.items() if key[0] == kind)
        )
        for kind in OF_PARAMETERS
    }
    gradient_gaps = []
    for key, seen in reference.seen.items():
        kind, theirs = key[0], other.seen.get(key)
        # A library may make other calls on another device, which are then not the same turns.
        is_by_turn = kind in ("output", "loss", "download")
        if is_by_turn and (theirs is None or reference.turns[key[:2]] != other.turns[key[:2]]):
            continue
        if theirs is None:
            if seen.sketch.norm or kind != "gradient":
                yield key, math.inf
            continue
        gap = sketches.gap(seen.sketch, theirs.sketch)
        if kind == "gradient":
            gradient_gaps.append(gap)
        size = max(seen.sketch.norm, theirs.sketch.norm, _NEGLIGIBLE * wholes.get(kind, 0.0))
        yield key, _relative(max(gap - seen.slack, 0.0), size)
    if gradient_gaps:
        yield _ALL_GRADIENTS, _relative(math.hypot(*gradient_gaps), wholes["gradient"])


def _relative(gap: float, size: float) -> float:
    return gap / size if size else (math.inf if gap else 0.0)


class _Pairing:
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
