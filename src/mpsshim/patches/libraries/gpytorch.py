"""A program that imports GPyTorch keeps float64 exact.

Narrowed, a GP with 150 points and noise of 1e-4 has a posterior sd of 1.0e-3 for the CPU's 2.3e-5
(GPyTorch 1.15): its kernel matrix is singular in float32, and its variance is clamped at 1e-6.
"""

import importlib

import torch

from mpsshim.dtypes.whole_process import keep_float64

apply = keep_float64


def probe() -> None:
    """Tell apart two points so close that float32 finds them perfectly correlated."""
    kernel = importlib.import_module("gpytorch").kernels.RBFKernel()
    x = torch.tensor([0, 1e-5], dtype=torch.float64, device="mps")
    assert 0 < 1 - kernel.double().to("mps")(x).to_dense()[0, 1].item() < 1e-9
