"""A worker of `run.py`: times `exact` against the CPU, and counts its transfers. Prints JSON."""

import json
import resource
import statistics
import sys
import time
import warnings

import torch
from torch import nn

import mpsshim

F64 = torch.float64
PEAK_UNIT = 1 if sys.platform == "darwin" else 1024  # of ru_maxrss, in bytes


def mlp(device):
    layers = nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    model, x = nn.Sequential(*layers).to(device, F64), torch.randn(32, 64, dtype=F64).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def gaussian_process(points):
    def make(device):
        from botorch.models import SingleTaskGP
        from gpytorch.mlls import ExactMarginalLogLikelihood

        x = torch.rand(points, 3, dtype=F64).to(device)
        model = SingleTaskGP(x, x.sum(-1, keepdim=True).sin())
        likelihood = ExactMarginalLogLikelihood(model.likelihood, model)
        return lambda: likelihood(model(x), model.train_targets).backward()

    return make


def ratio(make, rounds):
    """A step's time on `mps` over the CPU's. They take turns, each counting its fastest of four."""
    on_cpu, on_mps = make("cpu"), make("mps")

    def fastest(step):
        times = []
        for _ in range(4):
            started = time.process_time()
            step()
            times.append(time.process_time() - started)
        return min(times)

    return statistics.median(fastest(on_mps) / fastest(on_cpu) for _ in range(rounds))


def float64_loss(by_hand):
    model, x = nn.Linear(8, 8).to("mps"), torch.randn(4, 8, device="mps")
    target = torch.randn(4, 8, dtype=F64, device="cpu" if by_hand else "mps")

    def step():
        y = model(x).cpu().double() if by_hand else model(x)
        ((y - target).square() + (y * target).abs()).mean().backward()

    return step


def float64_state(by_hand):
    """Four midpoint steps of a float32 vector field, with the state in float64."""
    field = nn.Linear(8, 8).to("mps")
    start = torch.randn(4, 8, dtype=F64, device="cpu" if by_hand else "mps")

    def slope(y):
        return field(y.float().to("mps")).cpu().double() if by_hand else field(y.float())

    def step():
        y, size = start, start.new_full((4, 1), 0.1)
        for _ in range(4):
            first = slope(y)
            y = y + (size * first + size * slope(y + size * first)) / 2
        y.sum().backward()

    return step


def transfers(step):
    before = mpsshim.simulator.counts()["transfers"]
    step()
    return mpsshim.simulator.counts()["transfers"] - before


def growth_in_mib(step, steps):
    def peak_after(count):
        for _ in range(count):
            step()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * PEAK_UNIT / 2**20

    return -peak_after(1000) + peak_after(steps)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = {
        "Growth over 10,000 mixed steps": f"{growth_in_mib(float64_loss(False), 10_000):.1f} MiB"
    }
    for name, make, rounds in (
        ("MLP with Adam, against the CPU", mlp, 100),
        ("GP of 30 points, against the CPU", gaussian_process(30), 50),
        ("GP of 700 points, against the CPU", gaussian_process(700), 25),
    ):
        rows[name] = f"{ratio(make, rounds):.2f}x"
    if sys.platform != "darwin":  # only the simulator counts them
        for name, make in (("loss", float64_loss), ("solver state", float64_state)):
            ours, by_hand = transfers(make(False)), transfers(make(True))
            rows[f"Transfers a step, float32 network, float64 {name}"] = (
                f"{ours}; by hand {by_hand}"
            )
    print(json.dumps(rows))
