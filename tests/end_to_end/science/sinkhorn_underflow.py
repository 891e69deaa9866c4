"""The cost of moving one cloud of points onto another, by POT's default Sinkhorn solver."""

import ot
import torch


def measure(device):
    double = {"device": device, "dtype": torch.float64}
    torch.manual_seed(0)
    x = torch.randn(50, 2, dtype=torch.float64).to(**double)
    y = (torch.randn(60, 2, dtype=torch.float64) + 2).to(**double)
    masses = [torch.full((n,), 1 / n, **double) for n in (50, 60)]
    return float(ot.sinkhorn2(*masses, ot.dist(x, y), 0.05))
