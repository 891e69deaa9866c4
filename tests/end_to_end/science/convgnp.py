"""A ConvGNP on smooth curves: the held-out log-likelihood of a point, for each seed."""

import lab as B
import neuralprocesses.torch as nps
import torch


def batch(generator, device, tasks=8):
    x = torch.rand(tasks, 1, 80, generator=generator) * 4 - 2
    c = torch.randn(3, tasks, 1, 1, generator=generator)
    y = c[0] + c[1] * x.sin() + c[2] * x.cos() + 0.01 * torch.randn(x.shape, generator=generator)
    return [t.to(device) for t in (x[..., :20], y[..., :20], x[..., 20:], y[..., 20:])]


def train_and_score(device, seed):
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    model = nps.construct_convgnp(
        dim_x=1,
        dim_y=1,
        likelihood="lowrank",
        num_basis_functions=16,
        points_per_unit=8,
        unet_channels=(16, 16),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(250):
        optimizer.zero_grad()
        (-nps.loglik(model, *batch(generator, device), normalise=True).mean()).backward()
        optimizer.step()
    with torch.no_grad():
        return nps.loglik(model, *batch(generator, device, 32), normalise=True).mean().item()


def measure(device, seeds=range(5)):
    with B.on_device(device):
        return [train_and_score(device, seed) for seed in seeds]
