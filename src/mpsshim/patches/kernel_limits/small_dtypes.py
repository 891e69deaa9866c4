"""Widen the float8 dtypes that MPS lacks and, on an old macOS, bfloat16, on their way to the device."""

import torch

from mpsshim.dtypes import policy
from mpsshim.dtypes.entry.install import wrap_entry_points
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals, quirks


def install(edits: Edits) -> None:
    internals.optional(edits, "conversions")
    if internals.has("conversions"):
        float8 = {name for name in vars(torch) if name.startswith("float8_")}
        policy.claim(
            edits, (getattr(torch, name) for name in float8 - quirks.float8_on_mps().keys())
        )
        if not quirks.mps_has_bfloat16():
            policy.claim(edits, [torch.bfloat16])
        wrap_entry_points(edits)
