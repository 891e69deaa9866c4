"""A GPyTorch GP with 150 points and noise of 1e-4: the mean posterior sd."""

import gpytorch
import torch


class GP(gpytorch.models.ExactGP):
    def __init__(self, x, y, likelihood):
        super().__init__(x, y, likelihood)
        self.kernel = gpytorch.kernels.RBFKernel()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(x))


def measure(device):
    x = torch.linspace(0, 1, 150, dtype=torch.float64, device=device)
    positive = gpytorch.constraints.GreaterThan(1e-10)
    likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=positive)
    model = GP(x, (6 * x).sin(), likelihood).double().to(device).eval()
    likelihood.noise, model.kernel.lengthscale = 1e-8, 0.4
    return model(x[10:-10] + 1e-3).stddev.mean().item()
