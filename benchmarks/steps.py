"""A worker of `run.py`: it reads a case and a contender from stdin and prints seconds per step."""

import functools
import gc
import json
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

BLOCK_SECONDS = 0.03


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
ROWS = [(name, name, None) for name in CASES] + [
    (name, f"{name}, `{patch}` on", patch)
    for patch in ("device_align", "cuda")
    for name in ("MLP, float32", "Transformer, float32")
]


@functools.cache
def prepared(name, by_hand):
    step = (CASES | LARGE)[name](by_hand=by_hand)
    timed(step, 5)
    return step, max(2, int(BLOCK_SECONDS / timed(step, 5)))


def timed(step, count):
    started = time.perf_counter()
    for _ in range(count):
        step()
    torch.mps.synchronize()
    return (time.perf_counter() - started) / count


def measure(name, contender):
    if contender != "as is":
        mpsshim.disable() if contender == "by hand" else mpsshim.enable()
        if contender not in ("by hand", "defaults"):
            mpsshim.enable(contender)
    try:
        # Where the two scripts are the same, they share one model.
        step, count = prepared(name, contender == "by hand" and "float64" in name)
        timed(step, count // 2)  # the interpreter's caches are cold after patching
        gc.collect(0)
        return timed(step, count)
    except (TypeError, RuntimeError):
        return None


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    if sys.argv[1] == "shim":
        import mpsshim
    elif sys.argv[1] == "mpsify":
        import mpsify  # noqa: F401
    for request in map(json.loads, sys.stdin):
        print(
            json.dumps(ROWS if request == ["cases"] else measure(*request)),
            file=answers,
            flush=True,
        )
