"""BoTorch fits a GP to a parabola whose peak is at 0.3, and proposes the next point to try."""

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood


def measure(device):
    torch.manual_seed(0)
    x = torch.linspace(0, 1, 24, dtype=torch.float64, device=device)[:, None]
    y = -((x - 0.3) ** 2)
    model = SingleTaskGP(x, y, train_Yvar=torch.full_like(y, 1e-8))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    improvement = LogExpectedImprovement(model, best_f=y.max())
    bounds = x.new_tensor([[0.0], [1.0]])
    candidate, _ = optimize_acqf(improvement, bounds, q=1, num_restarts=2, raw_samples=32)
    return [candidate.item(), model.posterior(candidate).variance.sqrt().item()]
