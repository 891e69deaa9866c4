"""VIPosterior with q="nsf" in two dimensions; reported to give NaN samples on MPS (sbi#948)."""

import json
import sys

import torch
from sbi.inference import VIPosterior
from sbi.inference.potentials.base_potential import BasePotential
from torch.distributions import MultivariateNormal

device = sys.argv[1]
torch.manual_seed(0)

eye = torch.eye(2, device=device)
prior = MultivariateNormal(torch.zeros(2, device=device), eye)
x_o = torch.tensor([[1.0, -1.0]], device=device)


class GaussianPotential(BasePotential):
    """x ~ N(theta, 0.25 I), so the posterior is N(0.8 x_o, 0.2 I)."""

    def __call__(self, theta, track_gradients=True):
        with torch.set_grad_enabled(track_gradients):
            return MultivariateNormal(self.x_o[0], 0.25 * eye).log_prob(
                theta
            ) + self.prior.log_prob(theta)


potential = GaussianPotential(prior, x_o, device=device)
posterior = VIPosterior(
    potential, prior=prior, q="nsf", device=device, num_transforms=2, hidden_features=20
)
posterior.set_default_x(x_o)


def negative_elbo():
    with torch.no_grad():
        theta = posterior.q.sample((2000,))
        return (posterior.q.log_prob(theta) - potential(theta, track_gradients=False)).mean().item()


first = negative_elbo()
posterior.train(max_num_iters=100, n_particles=128, learning_rate=5e-3, show_progress_bar=False)
samples = posterior.sample((2000,))

print(
    json.dumps(
        {
            "first": first,
            "last": negative_elbo(),
            "device": str(samples.device),
            "posterior_mean": samples.mean(0).tolist(),
            "posterior_std": samples.std(0).tolist(),
            "nonfinite": int((~samples.isfinite()).sum()),
        }
    )
)
