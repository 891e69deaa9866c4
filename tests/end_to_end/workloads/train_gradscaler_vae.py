"""A small VAE trained with autocast + GradScaler + unscale_ + clipping."""

import json
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.amp.autocast_mode import autocast
from torch.amp.grad_scaler import GradScaler

device = sys.argv[1]
torch.manual_seed(0)
rng = np.random.default_rng(0)


class VAE(nn.Module):
    def __init__(self, dim=32, hidden=64, latent=4):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(dim, hidden), nn.ReLU(), nn.Linear(hidden, 2 * latent)
        )
        self.decoder = nn.Sequential(nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, dim))

    def forward(self, x):
        mu, log_var = self.encoder(x).chunk(2, dim=-1)
        z = mu + torch.randn_like(mu) * torch.exp(0.5 * log_var)
        return self.decoder(z), mu, log_var


signals = rng.normal(size=(512, 4)) @ rng.normal(size=(4, 32)) / 2 + 0.1 * rng.normal(
    size=(512, 32)
)
# float32 data: the only float64 there is GradScaler's own.
loader = torch.utils.data.DataLoader(torch.Tensor(signals), batch_size=64, shuffle=True)

vae = VAE().to(device)
optimizer = optim.AdamW(vae.parameters(), lr=3e-3, fused=device == "cuda")
scaler = GradScaler(device)

losses, overflows = [], 0
for epoch in range(20):
    total = 0.0
    for data in loader:
        data = data.to(device)
        optimizer.zero_grad()
        with autocast(device):
            recon, mu, log_var = vae(data)
            recon_loss = F.mse_loss(recon, data, reduction="sum")
            kl_loss = -0.5 * torch.sum(1 + log_var - mu.pow(2) - log_var.exp())
            loss = recon_loss + kl_loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        grad_norm = torch.nn.utils.clip_grad_norm_(vae.parameters(), 8.0).item()
        overflows += not np.isfinite(grad_norm)
        scaler.step(optimizer)
        scaler.update()
        total += loss.item()
    losses.append(total / len(signals))

print(
    json.dumps(
        {
            "first": losses[0],
            "last": losses[-1],
            "device": str(next(vae.parameters()).device),
            "grad_norm": grad_norm,
            "scale": scaler.get_scale(),
            "overflows": overflows,
            "autocast_dtype": str(recon.dtype),
        }
    )
)
