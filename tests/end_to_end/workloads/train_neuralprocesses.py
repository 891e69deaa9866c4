"""ConvCNP, ConvGNP and a latent ConvNP; loglik, elbo and predict without dtype_lik."""

import json
import sys

import lab as B
import neuralprocesses.torch as nps
import numpy as np
import torch

device = sys.argv[1]
torch.manual_seed(0)
rng = np.random.default_rng(0)
B.set_global_device(device)


def make_batch(tasks=8, n_context=12, n_target=16):
    x = rng.uniform(-1, 1, size=(tasks, 1, n_context + n_target))
    y = np.sin(3 * x + rng.uniform(0, 2 * np.pi, size=(tasks, 1, 1))) + 0.05 * rng.normal(
        size=x.shape
    )
    # The models are float32, so the CPU needs this cast too.
    x, y = B.cast(torch.float32, x), B.cast(torch.float32, y)
    return x[..., :n_context], y[..., :n_context], x[..., n_context:], y[..., n_context:]


small = dict(dim_x=1, dim_y=1, points_per_unit=16, unet_channels=(16, 16))
runs = [
    ("convcnp", nps.construct_convgnp(likelihood="het", **small), nps.loglik),
    (
        "convgnp",
        nps.construct_convgnp(likelihood="lowrank", num_basis_functions=8, **small),
        nps.loglik,
    ),
    ("convnp", nps.construct_convgnp(likelihood="het", dim_lv=4, **small), nps.elbo),
]
held_out = make_batch()

results = {}
for name, model, objective in runs:
    model = model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    first = -objective(model, *held_out).mean().item()
    for step in range(40):
        loss = -torch.mean(objective(model, *make_batch()))
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        last = -objective(model, *held_out).mean().item()
        mean, var, _, _ = nps.predict(model, *held_out[:3], num_samples=4)
    results[name] = {
        "first": first,
        "last": last,
        "device": str(mean.device),
        "loss_dtype": str(loss.dtype),
        "rmse": (mean - held_out[3]).pow(2).mean().sqrt().item(),
        "min_var": var.min().item(),
    }

print(
    json.dumps(
        {
            "first": results["convgnp"]["first"],
            "last": results["convgnp"]["last"],
            "device": str(next(model.parameters()).device),
            **results,
        }
    )
)
