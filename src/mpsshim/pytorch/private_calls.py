"""Private functions that patches call or wrap, and can do without."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Answer = TypeVar("Answer")

# Paths under `torch` of what the losses in `nn.functional` call.
REGRESSION_LOSSES = "_C._nn.mse_loss _C._nn.smooth_l1_loss _C._nn.huber_loss"
NLL_LOSSES = "_C._nn.cross_entropy_loss _C._nn.nll_loss_nd"
SOFTMAXES = ("_softmax", "_log_softmax")  # which take `half_to_float`
START_CUDA = "_lazy_init"  # in `torch.cuda`; torch calls it before any work there

is_jit_tracing = getattr(torch._C, "_is_tracing", bool)


def untraced(test: Callable[..., Answer], /, *args: Any, **kwargs: Any) -> Answer:
    """Ask a question about sizes, which under `torch.jit.trace` are tensors that warn of it."""
    if not is_jit_tracing():
        return test(*args, **kwargs)
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return test(*args, **kwargs)
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
