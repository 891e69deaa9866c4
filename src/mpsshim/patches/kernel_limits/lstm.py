"""`nn.LSTM(proj_size=...)`, which the fused MPS kernel refuses, runs as torch's generic cells.

torch uses those for a packed sequence on any device, so a padded batch is passed as a packed one.
"""

from typing import Any

import torch
from torch import Tensor

from mpsshim.ops.workarounds import Call
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, kernels, operands
from mpsshim.recording import events

FAULT = "LSTM with projections"


def install(edits: Edits) -> None:
    kernels.intercept(edits, "aten::lstm.input", _lstm, above_autograd=True)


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


def _lstm(op: internals.OpOverload, native: Function, /, *args: Any) -> Any:
    x, hidden = args[:2]
    is_batched = len(hidden) == 2 and all(t.dim() == 3 for t in (x, *hidden))
    if not is_batched or hidden[0].size(2) == hidden[1].size(2):
        return native(*args)
    result = as_packed(Call(op, native, args, {}))
    what = f"aten::lstm worked around ({FAULT})"
    events.record("kernel_limits", "workaround", what, nbytes=operands.nbytes(result))
    return result
