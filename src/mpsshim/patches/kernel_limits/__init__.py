"""Ops whose MPS kernel refuses some inputs, so that PYTORCH_ENABLE_MPS_FALLBACK does not help."""

import torch
import torch.nn.functional as F

from mpsshim.ops import workarounds
from mpsshim.patches.kernel_limits import derivatives, small_dtypes
from mpsshim.patches.kernel_limits.rows import ROWS
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals


def apply(edits: Edits) -> None:
    workarounds.install(edits, ROWS)
    internals.optional(edits, "Python kernels", derivatives.install)
    small_dtypes.install(edits)


def probe() -> None:
    x = torch.arange(25.0).reshape(1, 1, 5, 5)
    pooled = F.adaptive_avg_pool2d(x.to("mps"), 2)
    torch.testing.assert_close(pooled.cpu(), F.adaptive_avg_pool2d(x, 2))
    small = torch.tensor([0.5, 2.0]).to(torch.float8_e5m2)
    assert small.to("mps").float().tolist() == [0.5, 2.0]
