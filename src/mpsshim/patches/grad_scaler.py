"""`GradScaler("mps")` works before torch 2.8.

Without it: `unscale_` calls `.double()`, and both of the scaler's kernels are missing.
Reported in https://github.com/pytorch/pytorch/issues/142397.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpsshim.patching.edits import Edits
from mpsshim.pytorch import first_use, internals, kernels, operands
from mpsshim.pytorch.kernels import Native
from mpsshim.recording import events

_PATCH = "grad_scaler"


def apply(edits: Edits) -> None:
    first_use.deferred(edits).wrap(torch.amp.GradScaler, "unscale_", _unscale)
    kernels.intercept(
        edits, "aten::_amp_foreach_non_finite_check_and_unscale_", _check_and_unscale, rank=1
    )
    kernels.intercept(edits, "aten::_amp_update_scale_", _update_scale, rank=1)


def probe() -> None:
    weight = torch.nn.Parameter(torch.ones(2, device="mps"))
    scaler = torch.amp.GradScaler("mps")
    scaler.scale(weight.square().sum()).backward()
    scaler.step(torch.optim.SGD([weight], lr=0.25))
    scaler.update()
    assert weight.tolist() == [0.5, 0.5]


class _StaysFloat32(Tensor):
    """A scale that ignores `.double()`: its float32 reciprocal equals the float64 one, rounded."""

    __torch_function__ = internals.NO_TORCH_FUNCTION

    def double(self) -> Tensor:
        return self


def _unscale(unscale: Callable[[Any, Any], None], scaler: Any, /, optimizer: Any) -> None:
    """Keep the scale in float32 while `unscale_` takes its reciprocal."""
    scale = getattr(scaler, internals.SCALER_SCALE, None)
    if scale is None or not scale.is_mps:
        return unscale(scaler, optimizer)
    with internals.without_dispatch_modes():  # a dispatch mode would refuse to make a subclass
        setattr(scaler, internals.SCALER_SCALE, scale.as_subclass(_StaysFloat32))
    try:
        return unscale(scaler, optimizer)
    finally:
        setattr(scaler, internals.SCALER_SCALE, scale)


def _check_and_unscale(
    op: internals.OpOverload,
    native: Native,
    grads: list[Tensor],
    found_inf: Tensor,
    inverse: Tensor,
) -> None:
    """Flag any gradient that is not finite, and multiply each by the inverse of the scale."""
    if grads:
        finite = torch.stack([grad.isfinite().all() for grad in grads]).all()
        found_inf.masked_fill_(~finite, 1.0)
    for grad in grads:
        if grad.element_size() < 4:  # half precision would round the factor
            grad.copy_(grad.float() * inverse.view(()))
        else:
            grad.mul_(inverse.view(()))
    what = "gradients were unscaled in float32, on the device"
    events.record(_PATCH, "workaround", what, nbytes=operands.nbytes(grads))


def _update_scale(
    op: internals.OpOverload,
    native: Native,
    scale: Tensor,
    tracker: Tensor,
    found_inf: Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> Tensor:
    """Update the scale with the CPU's kernel, whose float64 product float32 would not match."""
    new_scale, new_tracker, found = (
        torch.tensor(t.item(), dtype=t.dtype, device="cpu") for t in (scale, tracker, found_inf)
    )
    op(new_scale, new_tracker, found, growth, backoff, interval)
    tracker.fill_(new_tracker.item())
    return scale.fill_(new_scale.item())
