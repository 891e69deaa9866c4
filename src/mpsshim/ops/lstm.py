"""Run an LSTM as torch's generic cells, in place of the fused MPS kernel.

torch uses those for a packed sequence on any device, so a padded batch is passed as a packed one.
"""

import torch
from torch import Tensor

from mpsshim.ops.workarounds import Call


def has_projections(call: Call) -> bool:
    hidden = call.named["hx"]
    return _is_batched(call) and bool(hidden[0].size(2) != hidden[1].size(2))


def drops_out(call: Call) -> bool:
    named = call.named
    return bool(named["train"] and named["dropout"] and named["num_layers"] > 1) and _is_batched(
        call
    )


def _is_batched(call: Call) -> bool:
    x, hidden = call.args[:2]
    return len(hidden) == 2 and all(t.dim() == 3 for t in (x, *hidden))


def as_packed(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    x, hidden, *options, batch_first = call.args
    steps = x.transpose(0, 1) if batch_first else x
    length, batch = steps.shape[:2]
    if not length:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    batch_sizes = torch.full((length,), batch, dtype=torch.int64, device="cpu")
    packed, h, c = torch.ops.aten.lstm.data(steps.flatten(0, 1), batch_sizes, hidden, *options)
    output = packed.unflatten(0, (length, batch))
    return output.transpose(0, 1) if batch_first else output, h, c
