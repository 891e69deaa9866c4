"""Where torch itself turns to float64 because float32 is not enough, it gets float64.

- `VonMises.sample`: narrowed, its rejection loop never ends for a concentration near 1e-4.
  Reported in https://github.com/pytorch/pytorch/issues/88443.
- `WeightedRandomSampler`: narrowed, a class that has half the weight beside five million other
  items is drawn 45.6% of the time, and weights below 1e-45 cannot be drawn at all.

Both hold in torch 2.5.1 and 2.13. Its other casts to float64 (quantization scales, `GradScaler`, the
check of a trace, printing) lose nothing that matters in float32.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import VonMises
from torch.utils.data import WeightedRandomSampler

from mpsshim.dtypes import modes
from mpsshim.dtypes.entry.install import serve_exact
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use

_PATCH = "torch_float64"


def apply(edits: Edits) -> None:
    serve_exact(edits)
    first_use.deferred(edits).wrap(VonMises, "sample", _sample_von_mises)
    edits.wrap(WeightedRandomSampler, "__init__", _init_sampler)


def probe() -> None:
    mean, concentration = torch.tensor([0, 1e-4], device="mps")
    angles = VonMises(mean, concentration).sample(torch.Size([500]))
    assert angles.is_mps and 1.6 < angles.std().item() < 2  # nearly uniform on the circle


def _sample_von_mises(sample: Function, distribution: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not distribution.loc.is_mps:
        return sample(distribution, *args, **kwargs)
    with modes.exact_for(_PATCH):
        return sample(distribution, *args, **kwargs)


def _init_sampler(init: Function, sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Let a sampler on MPS keep its weights in true float64, to draw from them later."""
    weights = args[0] if args else kwargs.get("weights")
    mps_is_default = torch.empty(0, dtype=torch.uint8).is_mps  # however it was set
    if not (mps_is_default or (isinstance(weights, Tensor) and weights.is_mps)):
        return init(sampler, *args, **kwargs)
    with modes.exact_for(_PATCH):
        return init(sampler, *args, **kwargs)
