"""Private functions that the workarounds for faulty kernels call or wrap."""

from collections.abc import Callable
from typing import Any

import torch

# Paths under `torch` of what the losses in `nn.functional` call.
REGRESSION_LOSSES = "_C._nn.mse_loss _C._nn.smooth_l1_loss _C._nn.huber_loss"
NLL_LOSSES = "_C._nn.cross_entropy_loss _C._nn.nll_loss_nd"

jit_trace = getattr(torch._C, "_get_tracing_state", lambda: None)  # None outside `torch.jit.trace`


def untraced(test: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
    """Ask a question about sizes, which under `torch.jit.trace` are tensors that warn of it."""
    if (state := jit_trace()) is None:
        return test(*args, **kwargs)
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return test(*args, **kwargs)
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
