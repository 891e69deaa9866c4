"""Widen float8 and, on a macOS that lacks it, bfloat16, on their way to the device."""

import torch

from mpsshim.dtypes import policy
from mpsshim.dtypes.entry.install import wrap_entry_points
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals, quirks


def install(edits: Edits) -> None:
    internals.optional(edits, "conversions")
    if internals.has("conversions"):
        policy.claim(edits, (v for k, v in vars(torch).items() if k.startswith("float8_")))
        if not quirks.mps_has_bfloat16():
            policy.claim(edits, [torch.bfloat16])
        wrap_entry_points(edits)
