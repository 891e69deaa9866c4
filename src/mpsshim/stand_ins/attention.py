"""The attention that the stand-ins share, over torch's. Tensors are (batch, token, head, feature)."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mpsshim.pytorch import quirks


class Window(NamedTuple):
    """How many keys a query sees before and after its own position. None is no limit."""

    before: int | None = None
    after: int | None = None
    from_the_end: bool = True  # the last query stands at the last key; or else first at first

    def distances(self, queries: int, keys: int, device: torch.device | str) -> Tensor:
        """How far each key lies after each query."""
        shift = keys - queries if self.from_the_end else 0
        rows, columns = (torch.arange(n, dtype=torch.int32, device=device) for n in (queries, keys))
        return columns - (rows[:, None] + shift)

    def mask(self, queries: int, keys: int, device: torch.device | str) -> Tensor:
        distance, most = self.distances(queries, keys, device), queries + keys
        before, after = (most if limit is None else min(limit, most) for limit in self[:2])
        return (distance >= -before) & (distance <= after)


EVERY_KEY = Window()
_HAS_AUTOCAST = quirks.autocast_supports_mps()  # asked here, since the compiler cannot trace that


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Window = EVERY_KEY,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    bias: Tensor | None = None,
    cap: float = 0.0,
) -> Tensor:
    """A query that sees no key gets zeros. The scores are softly limited to `cap`, before `bias`."""
    _check(q, k, v)
    if k.size(2) != q.size(2):
        k, v = (t.repeat_interleave(q.size(2) // k.size(2), 2) for t in (k, v))
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    queries, keys = q.size(2), k.size(2)
    is_plain = bias is None and not cap
    is_causal = is_plain and window[:2] == (None, 0) and queries == keys
    mask = is_blind = None
    if not is_causal and window[:2] != (None, None):
        mask = window.mask(queries, keys, q.device)
        if queries != keys:  # let a query that sees none see all, or its gradient would be NaN
            is_blind = ~mask.any(-1, keepdim=True)
            mask = mask | is_blind
    with _without_autocast(q.device.type):
        if not (queries and keys):
            output = q @ k.mT @ v
        elif is_plain:
            output = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, scale=scale)
        else:
            output = _attend_in_float32(q, k, v, mask, scale, dropout, bias, cap)
    if is_blind is not None:
        output = output.masked_fill(is_blind, 0)
    return output.transpose(1, 2).contiguous()


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not q.dim() == k.dim() == v.dim() == 4:
        need = "takes (batch, tokens, heads, features)"
    elif k.shape[:3] != v.shape[:3] or (q.size(0), q.size(3)) != (k.size(0), k.size(3)):
        need = "needs sizes that match"
    elif q.size(2) % k.size(2):
        need = "needs the query's heads to be a multiple of the key's"
    elif not q.dtype == k.dtype == v.dtype:
        need = "takes one dtype"
    else:
        return
    given = "; ".join(f"{tuple(t.shape)} of {t.dtype}" for t in (q, k, v))
    raise ValueError(f"attention {need}, but the query, key and value are {given}")


def _without_autocast(device: str) -> contextlib.AbstractContextManager[object]:
    """The originals compute in the dtype that they are given."""
    can_be_on = device != "mps" or _HAS_AUTOCAST
    return torch.autocast(device, enabled=False) if can_be_on else contextlib.nullcontext()


def _attend_in_float32(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    dropout: float,
    bias: Tensor | None,
    cap: float,
) -> Tensor:
    """A bias in half precision would be too coarse, and torch's attention cannot limit its scores."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q, k, v = (t.to(wide) for t in (q, k, v))
    offset = q.new_zeros(()) if bias is None else bias.to(wide)
    if mask is not None:
        offset = torch.where(mask, offset, -torch.inf)
    if not cap:
        return F.scaled_dot_product_attention(q, k, v, offset, dropout, scale=scale).to(dtype)
    scores = q @ k.mT * (q.size(-1) ** -0.5 if scale is None else scale)
    weights = (torch.tanh(scores / cap) * cap + offset).softmax(-1)
    return (F.dropout(weights, dropout) @ v).to(dtype)


def attend_each(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_lengths: Sequence[int],
    key_lengths: Sequence[int],
    attend_batch: Callable[[Tensor, Tensor, Tensor, slice], Tensor],
) -> Tensor:
    """Attend within each of several sequences that lie end to end, as (token, head, feature).

    Neighbours of one length make a batch. `attend_batch` is told which sequences those are.
    """
    given, needed = (len(q), len(k)), (sum(query_lengths), sum(key_lengths))
    if given != needed or len(query_lengths) != len(key_lengths):
        raise ValueError(
            f"{len(query_lengths)} sequences of queries and {len(key_lengths)} of keys have "
            f"{needed} tokens in all, but the tensors have {given}"
        )
    pairs = zip(query_lengths, key_lengths, strict=True)
    runs = [(len(list(run)), *lengths) for lengths, run in itertools.groupby(pairs)] or [(1, 0, 0)]
    qs = q.split([count * queries for count, queries, _ in runs])
    ks, vs = (t.split([count * keys for count, _, keys in runs]) for t in (k, v))
    outputs, first = [], 0
    for (count, queries, keys), *parts in zip(runs, qs, ks, vs, strict=True):
        lengths = (queries, keys, keys)
        q, k, v = (t.unflatten(0, (count, n)) for t, n in zip(parts, lengths, strict=True))
        outputs.append(attend_batch(q, k, v, slice(first, first + count)).flatten(0, 1))
        first += count
    return torch.cat(outputs)


def lengths_of(starts: Tensor) -> list[int]:
    """The lengths of the sequences that begin at these tokens; the last number is their end."""
    bounds = starts.tolist()
    if starts.dim() != 1 or bounds[:1] != [0] or bounds != sorted(bounds):
        raise ValueError(f"cu_seqlens must begin with 0 and never fall, but it is {starts}")
    return [end - start for start, end in itertools.pairwise(bounds)]
