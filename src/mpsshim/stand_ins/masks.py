"""The masks of `xformers.ops.fmha.attn_bias`. Each describes its pattern, and holds no matrix."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from mpsshim.stand_ins.attention import EVERY_KEY, Window

Device = torch.device | str


class AttentionBias:
    window = EVERY_KEY

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        """The mask as a tensor to add to the scores."""
        is_seen = self._pattern(shape[-2], shape[-1], device)
        return torch.zeros(shape, dtype=dtype, device=device).masked_fill(~is_seen, -torch.inf)

    def to(self, device: Device) -> "AttentionBias":
        return self

    def _pattern(self, queries: int, keys: int, device: Device) -> Tensor:
        return self.window.mask(queries, keys, device)


class LowerTriangularMask(AttentionBias):
    """Causal, with the first query at the first key."""

    window = Window(after=0, from_the_end=False)

    def __init__(self, device: Device | None = None) -> None:
        """It serves every device."""

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self.bias = bias

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        return super().materialize(shape, dtype, device) + self.bias

    def to(self, device: Device) -> AttentionBias:
        return type(self)(self.bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    """Causal, with the last query at the last key."""

    window = Window(after=0)

    def make_local_attention(self, window_size: int) -> AttentionBias:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    def __init__(self, _window_size: int) -> None:
        self.window = _last_keys(_window_size, from_the_end=True)


class LocalAttentionFromBottomRightMask(AttentionBias):
    def __init__(self, window_left: int, window_right: int) -> None:
        if min(window_left, window_right) < 0:
            raise ValueError(f"a window cannot be negative, as ({window_left}, {window_right}) is")
        self.window = Window(window_left, window_right)


def _last_keys(count: int, from_the_end: bool) -> Window:
    if count < 1:
        raise ValueError(f"window_size must be 1 or more, and not {count}")
    return Window(count - 1, 0, from_the_end)


class _Sequences:
    """Sequences that lie end to end."""

    def __init__(self, lengths: Iterable[int]) -> None:
        self.lengths = [int(length) for length in lengths]
        self.seqstart_py = [0, *itertools.accumulate(self.lengths)]
        self.min_seqlen, self.max_seqlen = min(self.lengths), max(self.lengths)

    @property
    def seqstart(self) -> Tensor:
        return torch.tensor(self.seqstart_py, dtype=torch.int32)

    def intervals(self) -> Iterable[tuple[int, int]]:
        return itertools.pairwise(self.seqstart_py)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Cut (1, token, ...) into batches of these many sequences; by default, of one."""
        sizes = batch_sizes or [1] * len(self.lengths)
        bounds = [self.seqstart_py[n] for n in (0, *itertools.accumulate(sizes))]
        parts = x.squeeze(0).split([end - start for start, end in itertools.pairwise(bounds)])
        return [t.unflatten(0, (n, len(t) // n)) for t, n in zip(parts, sizes, strict=True)]


@dataclasses.dataclass
class BlockDiagonalMask(AttentionBias):
    """Each sequence of queries sees only its own sequence of keys."""

    q_seqinfo: _Sequences
    k_seqinfo: _Sequences
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Iterable[int],
        kv_seqlen: Iterable[int] | None = None,
        *,
        device: Device | None = None,
    ) -> "BlockDiagonalMask":
        queries = _Sequences(q_seqlen)
        return cls(queries, queries if kv_seqlen is None else _Sequences(kv_seqlen))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple["BlockDiagonalMask", Tensor]:
        sequences = _sequences_of(tensors)
        return cls(sequences, sequences, [len(t) for t in tensors]), _end_to_end(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple["BlockDiagonalMask", Tensor, Tensor, Tensor | None]:
        mask = cls(_sequences_of(tensors_q), _sequences_of(tensors_k), [len(t) for t in tensors_q])
        values = None if tensors_v is None else _end_to_end(tensors_v)
        return mask, _end_to_end(tensors_q), _end_to_end(tensors_k), values

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def make_causal(self) -> "BlockDiagonalMask":
        return self._as(BlockDiagonalCausalMask)

    def make_causal_from_bottomright(self) -> "BlockDiagonalMask":
        return self._as(BlockDiagonalCausalFromBottomRightMask)

    def make_local_attention(self, window_size: int) -> "BlockDiagonalMask":
        return self._as(BlockDiagonalCausalMask, _last_keys(window_size, from_the_end=False))

    def make_local_attention_from_bottomright(self, window_size: int) -> "BlockDiagonalMask":
        window = _last_keys(window_size, from_the_end=True)
        return self._as(BlockDiagonalCausalFromBottomRightMask, window)

    def _as(
        self, kind: type["BlockDiagonalMask"], window: Window | None = None
    ) -> "BlockDiagonalMask":
        mask = kind(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)
        mask.window = window or mask.window
        return mask

    def _pattern(self, queries: int, keys: int, device: Device) -> Tensor:
        sizes = zip(self.q_seqinfo.lengths, self.k_seqinfo.lengths, strict=True)
        blocks = [self.window.mask(rows, columns, device) for rows, columns in sizes]
        pattern: Tensor = torch.block_diag(*blocks)
        return pattern


class BlockDiagonalCausalMask(BlockDiagonalMask):
    window = LowerTriangularMask.window


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    window = LowerTriangularFromBottomRightMask.window


def _sequences_of(batches: Sequence[Tensor]) -> _Sequences:
    return _Sequences(t.size(1) for t in batches for _ in range(len(t)))


def _end_to_end(batches: Sequence[Tensor]) -> Tensor:
    return torch.cat([t.flatten(0, 1) for t in batches])[None]


MEMBERS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(AttentionBias, LowerTriangularMask, LowerTriangularMaskWithTensorBias),
        *(LowerTriangularFromBottomRightMask, LowerTriangularFromBottomRightLocalAttentionMask),
        *(LocalAttentionFromBottomRightMask, BlockDiagonalMask, BlockDiagonalCausalMask),
        BlockDiagonalCausalFromBottomRightMask,
    )
}
