"""Decompositions of `mode` and `segment_reduce`; `decompositions.py` has the rules."""

import math

import torch
from torch import Tensor

# Beyond it, the index that the CPU gives for a repeated value is an accident of `std::sort`.
_LONGEST_STABLE_SORT = 16
_IDENTITIES = {"sum": 0.0, "mean": 0.0, "max": -math.inf, "min": math.inf}


def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The smallest of the commonest values, and the last place where it stands."""
    if x.is_complex() or not x.numel():
        raise ValueError
    moved = x.movedim(dim, -1)
    n = moved.size(-1) if x.dim() else 1
    if n > _LONGEST_STABLE_SORT:
        raise ValueError
    rows = moved.reshape(-1, n).contiguous()
    keys = rows.float() if x.is_floating_point() else rows.int() if x.element_size() < 4 else rows
    ordered, places = keys.sort(1).values, torch.arange(n, device=x.device)
    continues_run = (ordered == ordered.roll(1, 1)) & (places > 0)
    run_starts = torch.where(continues_run, 0, places).cummax(1).values
    # The longest run wins, and then the earliest. The score holds the place, for lack of an
    # `argmax` that promises the first of a tie.
    scores = (places - run_starts) * n + (n - 1 - places)
    winner = ordered.gather(1, n - 1 - scores.amax(1, keepdim=True) % n)
    is_winner = (keys == winner) | (keys.isnan() & winner.isnan())
    indices = torch.where(is_winner, places, 0).amax(1, keepdim=True)
    results = (t.view(moved.shape[:-1]) for t in (rows.gather(1, indices), indices))
    values, indices = (t.unsqueeze(dim) if keepdim and x.dim() else t for t in results)
    return values, indices


class _Segments:
    """Which segment each element is in. Tensors are viewed as (batch, the axis, the rest).

    Elements outside every segment belong to an extra one, which is dropped from the results.
    """

    def __init__(
        self, data: Tensor, lengths: Tensor | None, offsets: Tensor | None, axis: int
    ) -> None:
        given = lengths if offsets is None else offsets
        if given is None or given.dtype not in (torch.int32, torch.int64) or not given.is_mps:
            raise TypeError
        if data.dtype is not torch.float32 or not data.numel() or not given.numel():
            raise ValueError
        axis += data.dim() * (axis < 0)
        if axis != given.dim() - 1 or given.shape[:-1] != data.shape[:axis]:
            raise ValueError
        n, bounds = data.size(axis), given.reshape(-1, given.size(-1)).long()
        if offsets is None:
            bounds = torch.cat([torch.zeros_like(bounds[:, :1]), bounds.cumsum(1)], 1)
        self.values = data.reshape(len(bounds), n, -1)
        self.ends, self.lengths = bounds[:, -1], bounds.diff(dim=1).unsqueeze(2)
        self.count = self.lengths.size(1)
        self.result_shape = (*data.shape[:axis], self.count, *data.shape[axis + 1 :])
        places = torch.arange(n, device=data.device).repeat(len(bounds), 1)
        ids = torch.searchsorted(bounds.contiguous(), places, right=True) - 1
        self.ids = ids.masked_fill(ids < 0, self.count).unsqueeze(2).expand_as(self.values)

    def reduce(self, values: Tensor, how: str, initial: float) -> Tensor:
        totals = values.new_full((len(values), self.count + 1, values.size(2)), initial)
        return totals.scatter_reduce(1, self.ids, values, how)[:, :-1]

    def spread(self, by_segment: Tensor) -> Tensor:
        """Give each element its segment's value, or zero."""
        rows = by_segment.reshape(len(self.values), self.count, -1)
        return torch.cat([rows, torch.zeros_like(rows[:, :1])], 1).gather(1, self.ids)


def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    """Reduce each segment. Unless `unsafe`, it waits once to check `lengths`, as CUDA's does."""
    if indices is not None:
        raise ValueError
    segments = _Segments(data, lengths, offsets, axis)
    values, identity = segments.values, _IDENTITIES[reduce]
    is_checked = offsets is None and not unsafe
    if is_checked and not (segments.lengths >= 0).all() & (segments.ends == values.size(1)).all():
        raise ValueError
    start = identity if initial is None else initial
    if reduce in ("max", "min"):  # an atomic comparison may skip a NaN
        has_nan = segments.reduce(values.isnan().float(), "sum", 0) > 0
        result = segments.reduce(values, f"a{reduce}", start).masked_fill(has_nan, math.nan)
    else:
        result = segments.reduce(values, "sum", start)
    if reduce == "mean":  # an empty segment gives the initial value, or else NaN
        result = result / segments.lengths.clamp(min=int(initial is not None))
    return result.reshape(segments.result_shape).contiguous()


def segment_reduce_backward(
    grad: Tensor,
    output: Tensor,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
) -> Tensor:
    if reduce not in _IDENTITIES:
        raise ValueError
    segments = _Segments(data, lengths, offsets, axis)
    shares = segments.spread(grad)
    if reduce == "mean":
        counts = segments.lengths.expand(-1, -1, shares.size(2)).float()
        shares = shares / segments.spread(counts).clamp(min=1)
    elif reduce != "sum":
        is_chosen = segments.values.isnan() | (segments.values == segments.spread(output))
        ties = segments.spread(segments.reduce(is_chosen.float(), "sum", 0))
        # As in torch's kernels, a tie shares out only a positive gradient.
        shares = torch.where(shares > 0, shares / ties, shares).masked_fill(~is_chosen, 0)
    return shares.view(data.shape)
