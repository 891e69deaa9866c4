"""A sketch: sixteen numbers that stand for an array of any size when distances are measured.

Each element is added, with a random sign, to a random one of the sixteen. So the distance between
two sketches is that between their arrays, to within about 20%, and a wrong order shows too.
"""

import math
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, np.dtype[np.float64]]

SIZE = 16
_CHUNK = 2**16
# An element's slot gives its place and its sign. Arrays of up to SIZE elements are kept exactly.
_SLOTS = np.concatenate(
    [np.arange(SIZE), np.random.default_rng(0).integers(2 * SIZE, size=2 * _CHUNK)]
)


class Sketch(NamedTuple):
    shape: tuple[int, ...]
    values: Array
    norm: float
    odd: tuple[int, ...] = ()  # how many NaNs, infinities and negative infinities were left out

    @property
    def has_numbers(self) -> bool:
        return math.prod(self.shape) > sum(self.odd)

    def minus(self, other: "Sketch") -> "Sketch":
        difference = self.values - other.values
        return self._replace(values=difference, norm=length(difference))

    def joined(self, other: "Sketch", turn: int) -> "Sketch":
        """One sketch of both arrays. Each turn mixes the second one in differently."""
        signs = np.where(_SLOTS[SIZE + turn % _CHUNK :][:SIZE] < SIZE, 1.0, -1.0)
        counts = zip(self.odd or (0, 0, 0), other.odd or (0, 0, 0), strict=True)
        return Sketch(
            (math.prod(self.shape) + math.prod(other.shape),),
            self.values + signs * np.roll(other.values, turn),
            math.hypot(self.norm, other.norm),
            tuple(map(sum, counts)) if self.odd or other.odd else (),
        )


def of(array: Array) -> Sketch:
    flat = array.reshape(-1)
    odd: tuple[int, ...] = ()
    if not math.isfinite(norm := length(flat)):
        odd = tuple(int(test(flat).sum()) for test in (np.isnan, np.isposinf, np.isneginf))
        flat = np.nan_to_num(flat, posinf=0, neginf=0).clip(-1e140, 1e140)
        norm = length(flat)
    sums = np.zeros(2 * SIZE)
    for number, start in enumerate(range(0, flat.size, _CHUNK)):
        part = flat[start : start + _CHUNK]
        sums += np.bincount(_SLOTS[number * 7919 % _CHUNK :][: part.size], part, 2 * SIZE)
    return Sketch(array.shape, sums[:SIZE] - sums[SIZE:], norm, odd)


def gap(first: Sketch, second: Sketch) -> float:
    """The distance between two arrays; infinite if their sizes or their NaNs differ."""
    if first.odd != second.odd or math.prod(first.shape) != math.prod(second.shape):
        return math.inf
    return length(first.values - second.values)


def length(vector: Array) -> float:
    return math.sqrt(np.vdot(vector, vector))
