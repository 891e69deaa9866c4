"""Programs for the tests of `compare`, and faults to plant under them."""

import contextlib

import torch
from torch import nn

from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals, kernels


def mlp(*extra):
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), *extra, nn.Linear(16, 1))


def training(make=mlp, optimizer=torch.optim.Adam, steps=6, dtype=torch.float32):
    """A function that sets no seed, trains on `mps`, and returns its losses."""

    def analysis():
        model = make().to("mps", dtype)
        stepper, losses = optimizer(model.parameters(), 1e-2), []
        for _ in range(steps):
            x = torch.randn(32, 8, device="mps", dtype=dtype)
            stepper.zero_grad()
            loss = (model(x) - x[:, :1].sin()).square().mean()
            loss.backward()
            stepper.step()
            losses.append(loss.item())
        return losses

    return analysis


@contextlib.contextmanager
def planted(name, size=1e-3, in_backward=None):
    """On `mps`, an op's result, or its change to its target, is too large by this share."""

    def kernel(op, native, *args, **kwargs):
        if in_backward not in (None, internals.is_in_backward()):
            return native(*args, **kwargs)
        before = args[0].clone() if op._schema.is_mutable else 0
        result = native(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        if first is not None and first.is_floating_point():
            first.add_(first - before, alpha=size)
        return result

    edits = Edits("planted")
    kernels.intercept(edits, f"aten::{name}", kernel, rank=-1)
    try:
        yield
    finally:
        edits.undo()
