"""A sketch: a few numbers that stand for an array of any size when distances are measured.

The array is laid out in rows, and these are summed with random weights. So the distance between two
sketches is that between their arrays, to within about 20%, and a wrong order shows too.
"""

import math
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, np.dtype[np.float64]]

_WIDTH, _SUMS, _ROWS = 17, 3, 2**13  # a prime width spreads a tensor's columns over all the sums
_WEIGHTS = np.random.default_rng(0).choice(
    [-1.3, -1.1, -0.9, -0.6, 0.6, 0.9, 1.1, 1.3], (2 * _ROWS, _SUMS)
)
_WEIGHTS[0] = 1  # an array of one row keeps its distances exactly
_WEIGHTS = np.ascontiguousarray(_WEIGHTS.T) / math.sqrt(_SUMS)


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
        signs = np.sign(_WEIGHTS[:, 1 + turn % _ROWS :][:, :_WIDTH])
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
    count, rest = divmod(flat.size, _WIDTH)
    rows, sums = flat[: count * _WIDTH].reshape(count, _WIDTH), np.zeros((_SUMS, _WIDTH))
    for number, start in enumerate(range(0, count, _ROWS)):
        part, first = rows[start : start + _ROWS], number * 101 % _ROWS
        sums += _WEIGHTS[:, first : first + len(part)] @ part
    if rest:
        sums[:, :rest] += _WEIGHTS[:, count % _ROWS, None] * flat[-rest:]
    return Sketch(array.shape, sums, norm, odd)


def gap(first: Sketch, second: Sketch) -> float:
    """The distance between two arrays; infinite if their shapes or their NaNs differ."""
    if first.odd != second.odd or first.shape != second.shape:
        return math.inf
    return length(first.values - second.values)


def length(vector: Array) -> float:
    return math.sqrt(np.vdot(vector, vector))
