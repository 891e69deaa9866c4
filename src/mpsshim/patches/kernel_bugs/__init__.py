"""Ops known to give wrong values on MPS, or to abort the process, for input that they support.

Each row links its evidence. The last affected release is inferred from the date of the fix.
"""

import torch
import torch.nn.functional as F

from mpsshim.ops import workarounds
from mpsshim.patches.kernel_bugs import (
    attention,
    axes,
    convolutions,
    copies,
    draws,
    hidden_calls,
    inner_calls,
    linear,
    long_products,
    mixed_devices,
    norms,
    products,
    strides,
    threads,
    values,
    variances,
)
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals, quirks

_JOBS = (
    *(mixed_devices, strides, convolutions, norms, variances, linear, attention),
    *(products, long_products, axes, values, draws, copies),
)
ROWS = tuple(row for job in _JOBS for row in job.ROWS)


def apply(edits: Edits) -> None:
    applied = workarounds.install(edits, ROWS)
    edits.optional("inner calls", lambda inner: inner_calls.install(inner, applied))
    internals.optional(edits, "TorchScript", hidden_calls.cover_scripts)
    internals.optional(edits, "vmap", hidden_calls.cover_vmap)
    if edits.forced or quirks.threads_can_crash():
        threads.install(edits)


def probe() -> None:
    x = torch.linspace(1, 3, 6).reshape(2, 3)
    for function in (torch.lgamma, F.softplus, lambda t: t.sort(0, descending=True).values):
        torch.testing.assert_close(function(x.to("mps").t()).cpu(), function(x.t()))
    moved = [torch.full((64,), float(i)).to("mps", non_blocking=True) for i in range(6)]
    assert torch.stack(moved).mean(1).tolist() == [0, 1, 2, 3, 4, 5]
    video, frames = torch.rand(1, 2, 2, 256, 256), (0, 0, 0, 0, 2, 0)
    torch.testing.assert_close(F.pad(video.to("mps"), frames).cpu(), F.pad(video, frames))
