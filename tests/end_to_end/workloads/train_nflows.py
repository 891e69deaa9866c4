"""Fit a MAF and a neural spline flow with nflows, then sample from both."""

import json
import sys

import torch
from nflows.distributions.normal import StandardNormal
from nflows.flows.base import Flow
from nflows.transforms.autoregressive import (
    MaskedAffineAutoregressiveTransform,
    MaskedPiecewiseRationalQuadraticAutoregressiveTransform,
)
from nflows.transforms.base import CompositeTransform
from nflows.transforms.permutations import ReversePermutation
from sklearn.datasets import make_moons

device = sys.argv[1]
torch.manual_seed(0)

points, _ = make_moons(512, noise=0.1, random_state=0)
# The cast is the one in nflows' own moons example; the CPU needs it too.
x = torch.tensor(points, dtype=torch.float32).to(device)


def affine():
    return MaskedAffineAutoregressiveTransform(features=2, hidden_features=16)


def spline():
    return MaskedPiecewiseRationalQuadraticAutoregressiveTransform(
        features=2, hidden_features=16, num_bins=8, tails="linear", tail_bound=3.0
    )


results = {}
for name, make_layer in [("maf", affine), ("nsf", spline)]:
    layers = []
    for _ in range(3):
        layers += [ReversePermutation(features=2), make_layer()]
    flow = Flow(CompositeTransform(layers), StandardNormal(shape=[2])).to(device)
    optimizer = torch.optim.Adam(flow.parameters(), lr=5e-3)
    losses = []
    for step in range(80):
        optimizer.zero_grad()
        loss = -flow.log_prob(inputs=x).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        samples = flow.sample(1000)
    results[name] = {
        "first": losses[0],
        "last": losses[-1],
        "device": str(samples.device),
        "sample_mean": samples.mean(0).tolist(),
        "nonfinite": int((~samples.isfinite()).sum()),
    }

print(
    json.dumps(
        {
            "first": results["maf"]["first"],
            "last": results["maf"]["last"],
            "device": str(next(flow.parameters()).device),
            **results,
        }
    )
)
