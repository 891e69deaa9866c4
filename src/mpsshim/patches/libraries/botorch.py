"""A program that imports BoTorch keeps float64 exact.

Narrowed, a GP fitted to 24 nearly noiseless points has an sd of 1.0e-3 at the proposed point, for
the CPU's 7.4e-5 (BoTorch 0.18). BoTorch itself warns of any data that is not float64.
"""

import importlib

import torch

from mpsshim.dtypes.whole_process import keep_float64

apply = keep_float64


def probe() -> None:
    """Standardize outcomes with a large offset, which float32 cannot tell apart."""
    standardize = importlib.import_module("botorch.models.transforms").Standardize(1)
    y = torch.tensor([[1e9], [1e9 + 1], [1e9 + 2]], dtype=torch.float64, device="mps")
    assert standardize(y)[0].flatten().tolist() == [-1, 0, 1]
