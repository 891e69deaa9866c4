"""A worker of `run.py`: it reads a request from stdin, and prints seconds or counts per step."""

import functools
import json
import os
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from launch_bound import convolutional
from torch import nn

BLOCK_SECONDS = 0.015


def mlp(width=64):
    layers = (nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
    return nn.Sequential(*layers, nn.Linear(width, 32))


def transformer(width=32):
    block = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
    encoder = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
    return nn.Sequential(nn.Linear(32, width), encoder, nn.Linear(width, 32))


def squared_error(output, targets, by_hand):
    return F.mse_loss(output, targets)


def probit(output, targets, by_hand):
    """MPS lacks `log_ndtr`, which other ops can stand in for."""
    margin = output * targets
    return -torch.special.log_ndtr(margin.cpu() if by_hand else margin).mean()


def spectral(output, targets, by_hand):
    """MPS lacks `eigvalsh`, which only the CPU can compute."""
    covariance = (output - targets).flatten(0, 1).cov()
    return torch.linalg.eigvalsh(covariance.cpu() if by_hand else covariance)[-1]


def training(
    build,
    device,
    autocast=False,
    float64=False,
    shape=(4, 8, 32),
    loss_of=squared_error,
    by_hand=False,
):
    """A step that moves its batch, as a training loop does."""
    torch.manual_seed(0)
    model, data = build(), np.random.default_rng(0).normal(size=(2, *shape))
    model = (model.double() if float64 and not by_hand else model).to(device)
    x, y = torch.from_numpy(data if float64 else data.astype("float32"))
    if build is convolutional and not (by_hand and torch.__version__ < "2.14"):
        x = x.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)

    def step():
        if float64 and by_hand:
            inputs, targets = x.float().to(device), y.float().to(device)
        else:
            inputs, targets = x.to(device), y.to(device)
        optimizer.zero_grad()
        with torch.autocast(device, enabled=autocast):
            loss = loss_of(model(inputs), targets, by_hand)
        loss.backward()
        optimizer.step()

    return step


def batch(by_hand=False):
    x = torch.from_numpy(np.random.default_rng(0).normal(size=1_000_000))
    return (lambda: x.float().to("mps")) if by_hand else (lambda: x.to("mps"))


def case(*args, **kwargs):
    return functools.partial(training, *args, **kwargs)


CASES = {
    "MLP, float32": case(mlp, "mps"),
    "MLP, autocast": case(mlp, "mps", autocast=True),
    "Transformer, float32": case(transformer, "mps"),
    "Transformer, autocast": case(transformer, "mps", autocast=True),
    "MLP on the CPU": case(mlp, "cpu"),
    "Transformer on the CPU": case(transformer, "cpu"),
    "MLP, float64": case(mlp, "mps", float64=True),
    "Transformer, float64": case(transformer, "mps", float64=True),
    "CNN, channels last": case(convolutional, "mps", shape=(4, 8, 16, 16)),
    "MLP, probit loss": case(mlp, "mps", loss_of=probit),
    "MLP, eigenvalue loss": case(mlp, "mps", loss_of=spectral),
    "Moving 1M float64 values": batch,
}
LARGE = {
    f"large {d}": case(lambda: transformer(512), d, shape=(32, 128, 32)) for d in ("cpu", "mps")
}


@functools.cache
def prepared(name, by_hand):
    step = (CASES | LARGE)[name](by_hand=by_hand)
    timed(step, 10)
    return step, max(2, int(BLOCK_SECONDS / timed(step, 5)))


def timed(step, count):
    started = time.perf_counter()
    for _ in range(count):
        step()
    torch.mps.synchronize()
    return (time.perf_counter() - started) / count


def seconds(step, count):
    step()  # another process has had the caches
    return timed(step, count)


def waits_and_copies(step, count):
    """The fewest of three steps, since `heal` and `verify` check a call now and then."""
    import mpsshim_simulator

    found = []
    for _ in range(3):
        before = mpsshim_simulator.counts()
        step()
        after = mpsshim_simulator.counts()
        found.append([after[key] - before[key] for key in ("waits", "transfers")])
    return min(found)


def answer(question, name, by_hand):
    if question == "cases":
        return list(CASES)
    try:
        step, count = prepared(name, by_hand)
    except (TypeError, RuntimeError):  # MPS refuses it
        return None
    return {"seconds": seconds, "waits": waits_and_copies}[question](step, count)


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    if hasattr(os, "sched_setaffinity"):  # one core for all the contenders
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for request in map(json.loads, sys.stdin):
        print(json.dumps(answer(*request, sys.argv[1] == "by hand")), file=answers, flush=True)
