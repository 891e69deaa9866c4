"""Split a batch of matrices in two, for calls that would need an array too large for Metal."""

import itertools
import math
from collections.abc import Sequence

from torch import Tensor


def broadcast_batch(*matrices: Tensor) -> list[int]:
    """The sizes before the last two, after broadcasting."""
    sizes = itertools.zip_longest(*(reversed(t.shape[:-2]) for t in matrices), fillvalue=1)
    return [max(size) for size in sizes][::-1]


def exceeds(sizes: Sequence[int], limit: int) -> bool:
    """Whether an array of these sizes has more elements. The compiler's symbolic sizes never do."""
    elements = math.prod(sizes)
    return type(elements) is int and elements > limit


def may_exceed(a: Tensor, b: Tensor, limit: int) -> bool:
    """A quick bound on the sizes of two factors, and of their product along the last axis of `a`."""
    m, n = a.numel(), b.numel()
    if type(m * n) is not int or m * n <= limit:
        return False
    return m > limit or n > limit or m * n > limit * a.size(-1) ** 2


def halves(t: Tensor, dim: int) -> Sequence[Tensor]:
    """A tensor's two parts along a negative `dim`; itself twice if it is broadcast there."""
    return (t, t) if t.dim() < -dim or t.size(dim) == 1 else t.chunk(2, dim)
