"""`nn.LSTM(proj_size=...)`, which the fused MPS kernel refuses, runs as torch's generic cells.

torch uses those for a packed sequence on any device, so a padded batch is passed as a packed one.
"""

import torch
from torch import Tensor

from mpsshim.ops.workarounds import Call


def has_projections(call: Call) -> bool:
    x, hidden = call.args[:2]
    is_batched = len(hidden) == 2 and all(t.dim() == 3 for t in (x, *hidden))
    return is_batched and bool(hidden[0].size(2) != hidden[1].size(2))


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
