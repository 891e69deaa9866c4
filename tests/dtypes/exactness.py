"""Compare a program on `mps` under exact float64 with the same program on the CPU."""

import torch
from torch.utils._pytree import tree_leaves

F64 = torch.float64


def data(device, *shape, dtype=F64):
    """Values that float32 cannot hold, the same on each device."""
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.rand(shape, dtype=F64, generator=generator) + 0.5).to(dtype).to(device)


def network(device, dtype=F64):
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)
    return torch.nn.Sequential(*layers).to(dtype).to(device)


def assert_as_on_cpu(actual, expected, tolerance=1e-12):
    """The CPU's dtypes and values, in tensors that report `mps`."""
    pairs = list(zip(tree_leaves(actual), tree_leaves(expected), strict=True))
    assert pairs
    for got, wanted in pairs:
        assert (got.device.type, got.dtype) == ("mps", wanted.dtype)
        close = tolerance if wanted.dtype is F64 else 1e-5
        torch.testing.assert_close(got.detach().cpu(), wanted.detach(), rtol=close, atol=close)
