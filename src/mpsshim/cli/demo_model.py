"""The demo's script: ordinary PyTorch, with float64 data and an op that MPS lacks."""

import sys

import torch
from torch import nn


def train() -> float:
    """Tell the points inside a circle from those outside it; returns the accuracy."""
    torch.manual_seed(0)
    points = torch.rand(512, 2, dtype=torch.float64) * 4 - 2  # float64, as NumPy would give
    labels = torch.where(points.norm(dim=1) < 1.5, 1.0, -1.0).double()
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1), nn.Flatten(0)).double()

    model, x, y = model.to("mps"), points.to("mps"), labels.to("mps")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for step in range(201):
        optimizer.zero_grad()
        loss = -torch.special.log_ndtr(y * model(x)).mean()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"  step {step:3}  loss {loss.item():.3f}  on {loss.device}", flush=True)
    return float((model(x).sign() == y).float().mean())


if __name__ == "__main__":
    if not torch.backends.mps.is_available():
        sys.exit(3)
    try:
        accuracy = train()
    except (TypeError, NotImplementedError) as error:
        print(f"  {type(error).__name__}: {error}")
        sys.exit(1)
    print(
        f"  {'converged' if accuracy > 0.95 else 'did not converge'}: accuracy {accuracy:.1%}\n",
        flush=True,
    )
    sys.exit(accuracy <= 0.95)
