"""The loss calls a pretrained module-level MLP that `vae.to(device)` cannot reach.

The likelihood code picks a device of its own at import time. That is the CPU on a
Mac. With "cuda" it is cuda:0, so pass "cuda:1" to get the two-GPU mismatch.
"""

import json
import sys

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)

# ---- the library's likelihood module ----
LIB_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
N_KERNELS = 5

surrogate = nn.Sequential(
    nn.Linear(2, 16), nn.Sigmoid(), nn.Linear(16, N_KERNELS), nn.Softmax(dim=-1)
)
surrogate.eval()  # "frozen": in no optimizer, but requires_grad is left True
surrogate.to(LIB_DEVICE)
OFFSETS = torch.tensor(np.linspace(-0.3, 0.3, N_KERNELS)).to(LIB_DEVICE)  # float64, from NumPy


def log_likelihood(counts, log_rate):
    """A Poisson mixture whose weights come from the surrogate network."""
    k, log_rate = counts.reshape(-1, 1), log_rate.reshape(-1, 1)
    weights = surrogate(torch.cat([log_rate, torch.log1p(k)], dim=1))
    grid = torch.exp(log_rate + OFFSETS)
    log_kernels = torch.zeros(len(k), N_KERNELS).to(LIB_DEVICE)
    log_kernels[:, :] = k * torch.log(grid) - grid
    log_kernels -= torch.lgamma(k + 1)
    return torch.logsumexp(weights.log() + log_kernels, dim=1).reshape(counts.shape)


# ---- the user's script ----
class CountVAE(nn.Module):
    def __init__(self, genes, latent=3):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(genes, 32), nn.ReLU(), nn.Linear(32, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, 32), nn.ReLU(), nn.Linear(32, genes))

    def loss(self, counts):
        mu, log_var = self.encoder(torch.log1p(counts)).chunk(2, dim=-1)
        z = mu + torch.randn_like(mu) * torch.exp(0.5 * log_var)
        kl = -0.5 * (1 + log_var - mu**2 - log_var.exp()).sum(-1)
        return (kl - log_likelihood(counts, self.decoder(z)).sum(-1)).mean()


device = sys.argv[1]
rates = np.exp(1 + 0.4 * rng.normal(size=(128, 3)) @ rng.normal(size=(3, 20)))
counts = torch.Tensor(rng.poisson(rates)).to(device)
vae = CountVAE(genes=20).to(device)
optimizer = torch.optim.Adam(vae.parameters(), lr=1e-2)

losses = []
for step in range(150):
    optimizer.zero_grad()
    loss = vae.loss(counts)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(
    json.dumps(
        {
            "first": losses[0],
            "last": losses[-1],
            "device": str(next(vae.parameters()).device),
            "surrogate_device": str(next(surrogate.parameters()).device),
            # Must stay non-zero: the decoder learns only through the stray likelihood.
            "decoder_grad_norm": vae.decoder[-1].weight.grad.norm().item(),
        }
    )
)
