"""Exact GP regression on NumPy data with GPyTorch."""

import json
import sys

import gpytorch
import numpy as np
import torch

device = sys.argv[1]
torch.manual_seed(0)
rng = np.random.default_rng(0)

x = np.sort(rng.uniform(0, 1, 150))
y = np.sin(2 * np.pi * x) + 0.05 * rng.normal(size=x.shape)
train_x, train_y = torch.from_numpy(x).to(device), torch.from_numpy(y).to(device)


class ExactGP(gpytorch.models.ExactGP):
    def __init__(self, train_x, train_y, likelihood):
        super().__init__(train_x, train_y, likelihood)
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


likelihood = gpytorch.likelihoods.GaussianLikelihood()
model = ExactGP(train_x, train_y, likelihood).double().to(device)
mll = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

model.train()
losses = []
for step in range(80):
    optimizer.zero_grad()
    loss = -mll(model(train_x), train_y)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

model.eval()
grid = np.linspace(0, 1, 50)
with torch.no_grad(), gpytorch.settings.fast_pred_var():
    prediction = likelihood(model(torch.from_numpy(grid).to(device)))

print(
    json.dumps(
        {
            "first": losses[0],
            "last": losses[-1],
            "device": str(next(model.parameters()).device),
            "rmse": float(
                np.sqrt(np.mean((prediction.mean.cpu().numpy() - np.sin(2 * np.pi * grid)) ** 2))
            ),
            "noise": likelihood.noise.item(),
            "min_var": prediction.variance.min().item(),
        }
    )
)
