"""xformers' `memory_efficient_attention`, and the table of its modules."""

from typing import Any

import torch
from torch import Tensor

from mpsshim.stand_ins import attention, masks, uses

_NAME = "xformers.ops.memory_efficient_attention"


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | masks.AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Between the token and the feature there may be no axis, one of heads, or groups and heads."""
    if op is not None:
        uses.refuse(_NAME, "op, which names a CUDA kernel")
    if not (3 <= query.dim() == key.dim() == value.dim() <= 5):
        ranks = query.dim(), key.dim(), value.dim()
        raise ValueError(
            f"query, key and value must all have 3, 4 or 5 dimensions, and not {ranks}"
        )
    mask, bias = _mask_and_bias(attn_bias)
    if bias is not None:
        bias = bias.expand(len(query), *query.shape[2:-1], query.size(1), key.size(1))
        bias = _with_heads(bias, 1)
    if query.dim() == 5:  # a group may give one head of keys for all its heads of queries
        key, value = (t.expand(-1, -1, *query.shape[2:4], -1) for t in (key, value))
    q, k, v = (_with_heads(t, 2) for t in (query, key, value))
    if output_dtype is not None:
        q, k, v = (t.to(torch.promote_types(t.dtype, output_dtype)) for t in (q, k, v))
    uses.record(_NAME)

    def attend(q: Tensor, k: Tensor, v: Tensor, sequences: slice | None = None) -> Tensor:
        return attention.attend(q, k, v, mask.window, scale=scale, dropout=p, bias=bias)

    if not isinstance(mask, masks.BlockDiagonalMask):
        output = attend(q, k, v)
    elif len(q) == 1:
        lengths = mask.q_seqinfo.lengths, mask.k_seqinfo.lengths
        output = attention.attend_each(q[0], k[0], v[0], *lengths, attend)
    else:
        raise ValueError(f"a block-diagonal mask needs a batch of 1, and not of {len(q)}")
    return output.reshape(*query.shape[:-1], value.size(-1)).to(output_dtype or query.dtype)


def _mask_and_bias(given: object) -> tuple[masks.AttentionBias, Tensor | None]:
    if isinstance(given, Tensor) and not given.is_floating_point():
        raise ValueError(f"attn_bias is added to the scores, so it cannot be of {given.dtype}")
    if given is None or isinstance(given, Tensor):
        return masks.AttentionBias(), given
    if not isinstance(given, masks.AttentionBias) or type(given) not in masks.MEMBERS.values():
        uses.refuse(_NAME, f"an attn_bias of the class {type(given).__name__}")
    return given, given.bias if isinstance(given, masks.LowerTriangularMaskWithTensorBias) else None


def _with_heads(t: Tensor, axis: int) -> Tensor:
    """Give a tensor of rank 3, 4 or 5 exactly one axis of heads."""
    return t.unsqueeze(axis) if t.dim() == 3 else t.flatten(axis, axis + t.dim() - 4)


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    uses.record("xformers.ops.unbind")
    return x.unbind(dim)


_ATTENTION = {"memory_efficient_attention": memory_efficient_attention, **masks.MEMBERS}
MODULES: dict[str, dict[str, Any]] = {
    "xformers": {"__version__": "0.0.30"},
    "xformers.ops": {**_ATTENTION, "unbind": unbind},
    "xformers.ops.fmha": _ATTENTION,
    "xformers.ops.fmha.attn_bias": masks.MEMBERS,
}
