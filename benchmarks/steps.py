"""A worker of `run.py`: it reads a case from stdin and prints seconds per step."""

import functools
import json
import os
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

BLOCK_SECONDS = 0.015


def mlp(width=64):
    layers = (nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
    return nn.Sequential(*layers, nn.Linear(width, 32))


def transformer(width=32):
    block = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
    encoder = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
    return nn.Sequential(nn.Linear(32, width), encoder, nn.Linear(width, 32))


def training(build, device, autocast=False, float64=False, shape=(4, 8, 32), by_hand=False):
    """A step that moves its batch, as a training loop does."""
    torch.manual_seed(0)
    model, data = build(), np.random.default_rng(0).normal(size=(2, *shape))
    model = (model.double() if float64 and not by_hand else model).to(device)
    x, y = torch.from_numpy(data if float64 else data.astype("float32"))
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)

    def step():
        if float64 and by_hand:
            inputs, targets = x.float().to(device), y.float().to(device)
        else:
            inputs, targets = x.to(device), y.to(device)
        optimizer.zero_grad()
        with torch.autocast(device, enabled=autocast):
            loss = F.mse_loss(model(inputs), targets)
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
    "Moving 1M float64 values": batch,
}
LARGE = {
    f"large {d}": case(lambda: transformer(512), d, shape=(32, 128, 32)) for d in ("cpu", "mps")
}


@functools.cache
def prepared(name, by_hand):
    step = (CASES | LARGE)[name](by_hand=by_hand)
    timed(step, 35)
    return step, max(2, int(BLOCK_SECONDS / timed(step, 5)))


def timed(step, count):
    started = time.perf_counter()
    for _ in range(count):
        step()
    torch.mps.synchronize()
    return (time.perf_counter() - started) / count


def measure(name, by_hand):
    try:
        step, count = prepared(name, by_hand)
    except TypeError:  # float64
        return None
    step()  # another process has had the caches
    return timed(step, count)


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    if hasattr(os, "sched_setaffinity"):  # one core for all the contenders
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    if sys.argv[1] == "mpsify":
        import mpsify  # noqa: F401
    for name in map(json.loads, sys.stdin):
        answer = list(CASES) if name == "cases" else measure(name, sys.argv[1] == "by hand")
        print(json.dumps(answer), file=answers, flush=True)
