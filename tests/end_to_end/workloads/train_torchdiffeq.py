"""Fit a damped oscillator's matrix through torchdiffeq's dopri5, at its default tolerances."""

import json
import sys

import numpy as np
import torch
from scipy.linalg import expm
from torch import nn
from torchdiffeq import odeint

device = sys.argv[1]
torch.manual_seed(0)

A = np.array([[-0.1, 1.0], [-1.0, -0.1]])
times = np.linspace(0, 3, 15)
observed = torch.tensor(np.stack([expm(A * s) @ [1.0, 0.0] for s in times]), device=device)
t = torch.tensor(times, device=device)


class Dynamics(nn.Module):
    def __init__(self):
        super().__init__()
        self.A = nn.Parameter(torch.tensor(np.array([[0.0, 0.5], [-0.5, 0.0]])))
        self.evaluations = 0

    def forward(self, t, y):
        self.evaluations += 1
        return self.A @ y


func = Dynamics().to(device)
optimizer = torch.optim.Adam(func.parameters(), lr=0.03)
losses = []
for step in range(60):
    optimizer.zero_grad()
    loss = (odeint(func, observed[0], t, method="dopri5") - observed).pow(2).mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(
    json.dumps(
        {
            "first": losses[0],
            "last": losses[-1],
            "device": str(func.A.device),
            "matrix_error": float(np.abs(func.A.detach().cpu().numpy() - A).max()),
            "evaluations": func.evaluations,
        }
    )
)
