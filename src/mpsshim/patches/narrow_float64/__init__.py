"""Any float64 or complex128 asked of MPS becomes float32 or complex64.

Without it: "Cannot convert a MPS Tensor to float64 dtype", in every torch release.
Reported in https://github.com/pytorch/pytorch/issues/79019 and in most libraries that use NumPy.
"""

import torch

from mpsshim.base import versions
from mpsshim.dtypes import policy
from mpsshim.dtypes.entry.install import wrap_entry_points
from mpsshim.dtypes.request import DOUBLES
from mpsshim.patches.narrow_float64 import backward, functions, promotion, torchscript
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import first_use, internals


def apply(edits: Edits) -> None:
    policy.claim(edits, DOUBLES)
    wrap_entry_points(edits)
    internals.optional(edits, "backward passes", backward.install)
    internals.optional(edits, "TorchScript", torchscript.install)
    promotion.cover_scalars(edits)
    if edits.forced or versions.torch_is(">=2.13"):
        promotion.cover_comparisons(edits)
    edits.optional("the default dtype", promotion.cover_default_dtype)
    functions.install(first_use.deferred(edits))


def probe() -> None:
    x = torch.tensor([0.5, 2.0], dtype=torch.float64).to("mps")
    assert x.double().to("cpu", torch.float64).tolist() == [0.5, 2.0]
