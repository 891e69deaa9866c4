"""Judge a run's distances from the reference, against how far rounding alone carries others.

Training magnifies rounding, so no fixed tolerance will do. Each quantity has a band: the furthest
that a noisy reference has been from the reference, in this step or an earlier one.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from mpsshim.comparing.distances import ALL_GRADIENTS, Distance, Ruler
from mpsshim.comparing.records import OF_PARAMETERS, Key, Kind, Run, Step

MARGIN = 20  # how far outside its band a quantity must be
FLOOR = 3e-5  # a smaller relative distance is never a difference
HIDDEN = 1 / MARGIN  # in a band this wide, nothing can be seen
_NO_DIGIT = 0.1  # a distance that is no agreement, even inside the margin
_INHERITED = 0.1  # the share of the earlier gradients' band that every later quantity has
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
    results: int = 0  # of those, the ones that the function returned
    worst: float = 0.0
    hidden_from: int | None = None  # the step from which training cannot be judged
    is_nan: bool = False  # whether that is because the reference's parameters are NaN
    hidden: dict[Key, Difference] = dataclasses.field(default_factory=dict)  # outside training
    widest_band: float = 0.0  # but for parameters, whose smallest updates are mere rounding
    saw_gpu: bool = False
    model_is_on_gpu: bool | None = None  # None if no module or optimizer was seen


def judge(reference: Run, tried: Run, noisy: Sequence[Run]) -> Judgement:
    found, bands = Judgement(), dict[Key, float]()
    runs = (tried, *noisy)
    rulers = [Ruler() for _ in runs]
    every = itertools.zip_longest(reference.steps(), *(run.steps() for run in runs))
    for number, (step, own, *others) in enumerate(every, 1):
        if own is None and (step is None or tried.error or tried.was_stopped):
            break
        step, inherited = step or Step(number), _INHERITED * bands.get(ALL_GRADIENTS, 0.0)
        for run, ruler, other in zip(noisy, rulers[1:], others, strict=True):
            if run.error and not (other and other.is_training):  # rounding alone can crash it
                found.hidden_from = found.hidden_from or number
            elif other is not None or not run.was_stopped:
                for key, _, value, _ in ruler.measure(step, other or Step(number))[1]:
                    bands[key] = max(bands.get(key, 0.0), value)
        own, distances = rulers[0].measure(step, own or Step(number))
        if tried.error and not own.is_training:  # it crashed in this step
            distances = [distance for distance in distances if distance.key in own.seen]
        _note_devices(found, own)
        _judge_step(found, step, own, distances, bands, inherited)
        if found.difference:
            break
    return found


def unsteadiness(reference: Run, again: Run, gpu: Run) -> Difference | None:
    """Where two plain CPU runs part by a jump. Threads that sum in another order part gradually."""
    ruler = Ruler()
    for step, other, own in zip(reference.steps(), again.steps(), gpu.steps(), strict=False):
        found = [d for d in ruler.measure(step, other)[1] if d.value and _counts(d, own)]
        for distance in found:
            if distance.value > FLOOR and distance.key[0] not in ("update", "parameter"):
                return _difference(step, distance, 0.0)
        if found:
            break
    return None


def _counts(distance: Distance, own: Step) -> bool:
    """A library's downloads count only if they left the GPU."""
    key = distance.key
    is_from_gpu = key in own.seen and own.seen[key].on_gpu
    return key != ALL_GRADIENTS and (key[0] != "download" or distance.seen.is_users or is_from_gpu)


def _note_devices(found: Judgement, own: Step) -> None:
    for (kind, _, _), seen in own.seen.items():
        found.saw_gpu |= seen.on_gpu
        if kind in ("output", "loss", *OF_PARAMETERS):
            found.model_is_on_gpu = found.model_is_on_gpu or seen.on_gpu


def _judge_step(
    found: Judgement,
    step: Step,
    own: Step,
    distances: list[Distance],
    bands: dict[Key, float],
    inherited: float,
) -> None:
    whole = next((d.value for d in distances if d.key == ALL_GRADIENTS), None)
    whole_band = bands.get(ALL_GRADIENTS, 0.0)
    is_lost = whole is not None and _NO_DIGIT < whole <= MARGIN * whole_band
    is_nan = any(key[0] == "parameter" and any(s.sketch.odd[:1]) for key, s in step.seen.items())
    if found.hidden_from is None and (whole_band > HIDDEN or is_lost or is_nan):
        found.hidden_from, found.is_nan = step.number, is_nan
    found.widest_band = max(found.widest_band, whole_band)
    offenders, visible = [], []
    for distance in distances:
        key, seen, value, slack = distance
        if not _counts(distance, own) or (
            found.hidden_from and key[0] in (*OF_PARAMETERS, "course")
        ):
            continue
        band = max(bands.get(key, 0.0), inherited)
        if key[0] not in OF_PARAMETERS:
            found.widest_band = max(found.widest_band, bands.get(key, 0.0))
        if value - slack > max(MARGIN * band, FLOOR):
            offenders.append(_difference(step, distance, band))
        elif band <= HIDDEN and value <= _NO_DIGIT and seen.sketch.has_numbers:
            visible.append(Point(step.number, value, band))
            found.results += key[0] == "result"
        elif key[0] == "result" or (seen.is_users and not step.is_training):
            found.hidden[(*key[:2], 0)] = _difference(step, distance, band)
    if offenders:
        found.difference = _earliest(offenders)._replace(others=len(offenders) - 1)
        visible += (Point(step.number, o.distance, o.band) for o in offenders)
    found.values += len(visible)
    if whole is not None or visible:
        point = max(visible) if whole is None else Point(step.number, whole, whole_band)
        _add_point(found.points, point)
        if not found.hidden_from:
            found.worst = max(found.worst, point.distance)
            found.steps += step.is_training


def _difference(step: Step, distance: Distance, band: float) -> Difference:
    (kind, _, _), seen, value, _ = distance
    number = step.number if step.is_training and kind != "result" else None
    return Difference(number, kind, seen.name, seen.site, value, band, 0)


def _earliest(offenders: list[Difference]) -> Difference:
    """The nearest to the cause. Backward runs from the last layer, so that is the last gradient."""
    first = offenders[0]
    return [o for o in offenders if o.kind == "gradient"][-1] if first.kind == "gradient" else first


def _add_point(points: list[Point], point: Point) -> None:
    if len(points) == _MOST_POINTS:  # keep the worse of each pair, and the first as it is
        pairs = itertools.zip_longest(points[1::2], points[2::2], fillvalue=points[-1])
        points[1:] = [max(pair, key=lambda p: p.distance) for pair in pairs]
    points.append(point)
