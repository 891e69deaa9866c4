"""Neural posterior estimation with sbi's nflows MAF."""

import json
import sys
import tempfile

import numpy as np
import torch
from sbi.inference import NPE
from sbi.neural_nets import posterior_nn
from sbi.utils import BoxUniform
from sbi.utils.tracking import TensorBoardTracker
from sbi.utils.user_input_checks import process_simulator
from torch.utils.tensorboard import SummaryWriter

device = sys.argv[1]
torch.manual_seed(0)
rng = np.random.default_rng(0)


def numpy_simulator(theta):
    return theta + 1.0 + 0.2 * rng.normal(size=theta.shape)


prior = BoxUniform(low=-2 * torch.ones(2), high=2 * torch.ones(2), device=device)
simulator = process_simulator(numpy_simulator, prior, is_numpy_simulator=True)
theta = prior.sample((1000,))
x = simulator(theta.cpu()).to(device)
x_o = torch.tensor([[1.5, 0.5]], device=device)  # true theta: (0.5, -0.5)

with tempfile.TemporaryDirectory() as log_dir, SummaryWriter(log_dir) as writer:
    inference = NPE(
        prior,
        density_estimator=posterior_nn("maf", hidden_features=20, num_transforms=5),
        device=device,
        tracker=TensorBoardTracker(writer),
        show_progress_bars=False,
    )
    estimator = inference.append_simulations(theta, x).train(max_num_epochs=30, learning_rate=5e-3)

posterior = inference.build_posterior(estimator)
samples = posterior.sample((1000,), x=x_o, show_progress_bars=False)
log_prob = posterior.log_prob(samples[:100], x=x_o)
losses = inference.summary["training_loss"]

print()
print(
    json.dumps(
        {
            "first": losses[0],
            "last": losses[-1],
            "device": str(next(estimator.parameters()).device),
            "posterior_mean": samples.mean(0).tolist(),
            "posterior_std": samples.std(0).tolist(),
            "log_prob": log_prob.mean().item(),
            "nonfinite": int((~samples.isfinite()).sum()),
        }
    )
)
