"""A worker of `run.py`: steps so small that launching their kernels is nearly all their cost.

With a library of callgrind's client requests as its last argument, it has each step's instructions
counted. Without, it answers requests for times, as `steps.py` does.
"""

import ctypes
import functools
import gc
import json
import os
import sys
import threading
import time

import torch
from torch import nn

STEPS_COUNTED = 10


def mlp():
    layers = (nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
    return nn.Sequential(*layers, nn.Linear(64, 32))


def transformer():
    return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)


def convolutional():
    """Its BatchNorm gets channels-last input, whose gradient a Mac gets wrong up to torch 2.13."""
    layers = (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))
    return nn.Sequential(*layers)


CASES = {
    "MLP on the CPU, GPU never used": (mlp, "cpu", torch.float32),  # so it must come first
    "MLP, float32 on `mps`": (mlp, "mps", torch.float32),
    "Transformer layer, float32 on `mps`": (transformer, "mps", torch.float32),
    "CNN, channels last": (convolutional, "mps", torch.float32),
    "MLP in narrowed float64": (mlp, "mps", torch.float64),
}


@functools.cache
def prepared(name, by_hand=False):
    """A training step that has run often enough to be in its steady state."""
    build, device, dtype = CASES[name]
    torch.manual_seed(0)
    model = (build() if by_hand else build().to(dtype)).to(device)
    data = torch.randn(2, 4, 8, 32, dtype=dtype)
    if build is convolutional:
        is_fixed = by_hand and torch.__version__ < "2.14"
        layout = torch.contiguous_format if is_fixed else torch.channels_last
        data = (torch.randn(4, 8, 16, 16).to(memory_format=layout), torch.randn(4, 8, 16, 16))
    casts = by_hand and dtype is torch.float64
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)

    def step():
        x, y = ((t.float() if casts else t).to(device) for t in data)
        optimizer.zero_grad()
        (0.5 * nn.functional.mse_loss(model(x), y)).backward()
        optimizer.step()

    for _ in range(12):
        step()
    return step


def start_a_thread():
    """A notebook has several, and the shim watches more once there is a second."""
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def count(by_hand, counter):
    for name in CASES:
        step = prepared(name, by_hand)
        gc.collect()
        gc.disable()
        counter.start()
        step()
        counter.zero()
        for _ in range(STEPS_COUNTED):
            step()
        counter.dump(name.encode())
        gc.enable()


def seconds(step):
    step()  # another process has had the caches
    started = time.perf_counter()
    for _ in range(STEPS_COUNTED):
        step()
    return (time.perf_counter() - started) / STEPS_COUNTED


if __name__ == "__main__":
    start_a_thread()
    by_hand = sys.argv[1] == "by hand"
    if sys.argv[2:]:
        count(by_hand, ctypes.CDLL(sys.argv[2]))
        sys.exit()
    if hasattr(os, "sched_setaffinity"):  # one core for both contenders
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for question, case in map(json.loads, sys.stdin):
        answer = list(CASES) if question == "cases" else seconds(prepared(case, by_hand))
        print(json.dumps(answer), flush=True)
