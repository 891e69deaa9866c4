"""`flash_attn.layers.rotary`: turn pairs of features by an angle that grows with the position."""

from typing import Any

import torch
from torch import Tensor, nn

from mpsshim.stand_ins import attention, uses

Offsets = int | Tensor  # one for all sequences, or one for each
_MODULE = "flash_attn.layers.rotary"


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair (a, b) becomes (-b, a). A pair is two neighbours, or has one feature in each half."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-b, a), axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    uses.record(f"{_MODULE}.apply_rotary_emb_torch")
    return _turn(x, cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Offsets = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`max_seqlen` only sizes the original's launch, and `cu_seqlens` says more."""
    uses.record(f"{_MODULE}.apply_rotary_emb")
    turned = _turn_at(_positions(x, len(cos), seqlen_offsets, cu_seqlens), x, cos, sin, interleaved)
    return _written(x, turned) if inplace else turned


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: Offsets = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """`qkv` is (batch, token, 3, head, feature), or has the heads of all three on one axis."""
    uses.record(f"{_MODULE}.apply_rotary_emb_qkv_")
    if (queries := qkv.size(3) if qkv.dim() == 5 else num_heads_q) is None:
        raise ValueError("a qkv of four dimensions needs num_heads_q")
    heads = qkv.flatten(2, -2)
    keys = (heads.size(2) - queries) // 2
    q, k, v = heads.split((queries, keys, keys), 2)
    positions = _positions(qkv, len(cos), seqlen_offsets)
    q = _turn_at(positions, q, cos, sin, interleaved)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    k = _turn_at(positions, k, cos_k, sin_k, interleaved)
    return _written(qkv, torch.cat((q, k, v), 2).reshape(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: Offsets = 0
) -> Tensor:
    uses.record(f"{_MODULE}.apply_rotary_emb_kv_")
    k, v = kv.unbind(2)
    k = _turn_at(_positions(kv, len(cos), seqlen_offsets), k, cos, sin, interleaved)
    return _written(kv, torch.stack((k, v), 2))


class RotaryEmbedding(nn.Module):
    """It adds nothing to a `state_dict`, as the original does not."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        *,  # releases disagree about the order of these
        device: Any = None,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        if scale_base is not None or not pos_idx_in_fp32:
            what = "pos_idx_in_fp32=False" if scale_base is None else "scale_base"
            uses.refuse(f"{_MODULE}.RotaryEmbedding", what)
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.register_buffer("inv_freq", self._frequencies(device), persistent=False)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: Offsets = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        tokens = max(qkv.size(1), 0 if kv is None else kv.size(1))
        length = max_seqlen or tokens + _largest(seqlen_offset)
        frequencies = self.get_buffer("inv_freq").to(qkv.device)
        if frequencies.dtype is not torch.float32:  # the model was cast, and they lost their digits
            frequencies = self._frequencies(qkv.device)
        angles = torch.arange(length, device=qkv.device)[:, None] * frequencies
        cos, sin = angles.cos().to(qkv.dtype), angles.sin().to(qkv.dtype)
        shared: dict[str, Any] = {"interleaved": self.interleaved, "seqlen_offsets": seqlen_offset}
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, num_heads_q=num_heads_q, **shared)
        q = apply_rotary_emb(qkv, cos, sin, inplace=True, **shared)
        return q, apply_rotary_emb_kv_(kv, cos, sin, **shared)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(f"mpsshim's stand-in for RotaryEmbedding has no {name}") from None

    def _frequencies(self, device: Any) -> Tensor:
        steps = torch.arange(0, self.dim, 2, device=device, dtype=torch.float32)
        frequencies: Tensor = 1 / self.base ** (steps / self.dim)
        return frequencies


def _largest(offsets: Offsets) -> int:
    return int(offsets.max()) if isinstance(offsets, Tensor) else offsets


def _positions(x: Tensor, limit: int, offsets: Offsets, cu_seqlens: Tensor | None = None) -> Tensor:
    """The position of each token. They must be below `limit`, since MPS does not check an index."""
    if cu_seqlens is None:
        positions = torch.arange(x.size(1), device=x.device)
        positions = positions + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
        end = x.size(1) + _largest(offsets)
    else:
        lengths = attention.lengths_of(cu_seqlens)
        firsts = offsets.tolist() if isinstance(offsets, Tensor) else [offsets] * len(lengths)
        spans = [(first, first + n) for first, n in zip(firsts, lengths, strict=True)]
        padding = [0] * (len(x) - sum(lengths))
        positions = torch.tensor(
            [n for span in spans for n in range(*span)] + padding, device=x.device
        )
        end = max(last for _, last in spans)
    if end > limit:
        raise ValueError(f"cos and sin have {limit} positions, but the tokens need {end}")
    return positions


def _turn_at(positions: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (t.detach()[positions].to(wide) for t in (cos, sin))
    return _turn(x.to(wide), cos, sin, interleaved).to(x.dtype)


def _turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`cos` and `sin` have one value for each token and pair. Any further features stay as they are."""
    if (turned := 2 * cos.size(-1)) > x.size(-1):
        raise ValueError(f"cos and sin turn {turned} features, but a head has only {x.size(-1)}")
    axis = -1 if interleaved else -2
    cos, sin = (torch.stack((t, t), axis).flatten(-2).unsqueeze(-2) for t in (cos, sin))
    pairs, rest = x[..., :turned], x[..., turned:]
    return torch.cat((pairs * cos + rotate_half(pairs, interleaved) * sin, rest), -1)


def _written(x: Tensor, turned: Tensor) -> Tensor:
    """Write in place. The original does so unseen by autograd, so it may write a leaf or any view."""
    if not turned.requires_grad:
        return x.copy_(turned)
    x.data.copy_(turned.detach())
    return turned


MEMBERS: dict[str, Any] = {"apply_rotary_emb_func": apply_rotary_emb} | {
    member.__name__: member
    for member in (
        *(rotate_half, apply_rotary_emb_torch, apply_rotary_emb),
        *(apply_rotary_emb_qkv_, apply_rotary_emb_kv_, RotaryEmbedding),
    )
}
