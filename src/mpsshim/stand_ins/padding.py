"""`flash_attn.bert_padding`: take the padding out of a batch, and put it back."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpsshim.stand_ins import uses


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    uses.record("flash_attn.bert_padding.index_first_axis")
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    uses.record("flash_attn.bert_padding.index_put_first_axis")
    return _spread(values, indices, first_axis_dim)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The kept tokens, their indices, `cu_seqlens`, the longest length, and the lengths in use."""
    uses.record("flash_attn.bert_padding.unpad_input")
    is_kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    used = attention_mask.sum(-1, dtype=torch.int32)
    return (*_gather(hidden_states, is_kept, is_kept.sum(-1)), used)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of the mask lists the lengths of the sequences in that row, and then zeros."""
    uses.record("flash_attn.bert_padding.unpad_input_for_concatenated_sequences")
    lengths = attention_mask_in_length
    is_kept = torch.arange(lengths.size(-1), device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _gather(hidden_states, is_kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    uses.record("flash_attn.bert_padding.pad_input")
    return torch.unflatten(_spread(hidden_states, indices, batch * seqlen), 0, (batch, seqlen))


def _gather(batch: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = is_kept.flatten().nonzero().flatten()
    starts = F.pad(lengths.int().cumsum(0, dtype=torch.int32), (1, 0))
    return batch.flatten(0, 1).index_select(0, indices), indices, starts, int(lengths.max())


def _spread(tokens: Tensor, indices: Tensor, length: int) -> Tensor:
    return tokens.new_zeros(length, *tokens.shape[1:]).index_put((indices,), tokens)


MEMBERS: dict[str, Any] = {
    function.__name__: function
    for function in (
        *(index_first_axis, index_put_first_axis, pad_input),
        *(unpad_input, unpad_input_for_concatenated_sequences),
    )
}
