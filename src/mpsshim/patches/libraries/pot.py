"""A program that imports POT (`import ot`) keeps float64 exact.

Narrowed, the default Sinkhorn solver gives a transport cost of 0.000063 for the CPU's 8.375
(POT 0.9): its kernel, exp(-cost / reg), underflows in float32.
"""

import importlib

import torch

from mpsshim.dtypes.whole_process import keep_float64

apply = keep_float64


def probe() -> None:
    """Move all the mass at a cost of 10, which needs exp(-200). That is zero in float32."""
    mass = torch.ones(1, dtype=torch.float64, device="mps")
    cost = importlib.import_module("ot").sinkhorn2(mass, mass, 10 * mass[None], 0.05)
    assert abs(cost.item() - 10) < 1e-9
