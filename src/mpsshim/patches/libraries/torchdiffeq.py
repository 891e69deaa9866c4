"""A program that imports torchdiffeq keeps float64 exact.

Narrowed, three Kepler orbits by dopri8 at rtol=1e-9 take over 8,000 evaluations for the CPU's
2,043 (torchdiffeq 0.2): rounding alone exceeds the tolerance, so the step keeps shrinking.

A float32 state stays on the GPU. The solver's clock is float64 even then, as it is on the CPU.
"""

import importlib
import math

import torch

from mpsshim.dtypes.whole_process import keep_float64

apply = keep_float64


def probe() -> None:
    """Solve a decay to more digits than float32 has."""
    odeint = importlib.import_module("torchdiffeq").odeint
    times = torch.tensor([0, 1], dtype=torch.float64, device="mps")
    decayed = odeint(lambda t, y: -y, times[1:], times, rtol=1e-11, atol=1e-11)[-1]
    assert abs(decayed.item() - math.exp(-1)) < 1e-9
