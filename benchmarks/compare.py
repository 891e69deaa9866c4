"""A worker of `run.py`: what `mpsshim.compare` costs, and the smallest fault that it catches."""

import contextlib
import json
import os
import pickle
import resource
import runpy
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import mpsshim
from mpsshim.comparing import inquiry
from mpsshim.comparing.records import Run

TESTS = Path(__file__).resolve().parents[1] / "tests"


def training(width, batch, steps, device="mps"):
    def analysis():
        layers = (nn.Linear(32, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, width))
        model = nn.Sequential(*layers, nn.GELU(), nn.Linear(width, 32)).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 1e-4)
        for _ in range(steps):
            x = torch.randn(batch, 32).to(device)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x).backward()
            optimizer.step()

    return analysis


def agreeing(*size):
    found = mpsshim.compare(training(*size))
    assert found.verdict == "agree", found


def seconds(work, *arguments):
    def once():
        started = time.process_time()
        work(*arguments)
        return time.process_time() - started

    return min(once() for _ in range(3))


def cost(width, batch):
    """Against the CPU alone. Two lengths of run take the start-up out."""

    def on_cpu(*size):
        with mpsshim.disabled():
            training(*size, "cpu")()

    compared, plain = (
        seconds(work, width, batch, 210) - seconds(work, width, batch, 10)
        for work in (agreeing, on_cpu)
    )
    return f"{compared / plain:.1f}x of {plain / 200 * 1000:.1f} ms"


def memory(width, steps):
    """The process's peak in MiB, and the most bytes that are kept of a step."""
    sizes, append = [0], Run.append

    def measured(run, step):
        sizes[0] = max(sizes[0], len(pickle.dumps(step)))
        append(run, step)

    Run.append = measured
    agreeing(width, 32, steps)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return [peak / (2**20 if sys.platform == "darwin" else 2**10), sizes[0]]


def smallest(workload):
    """The least error in backward's products that gives "differ", in powers of ten; None if none."""
    sys.path[0] = str(TESTS / "comparing")  # here, `sparse.py` would hide a library
    from programs import planted

    sys.argv[1:] = ["mps"]
    path = str(TESTS / f"end_to_end/workloads/train_{workload}.py")
    caught = None
    for size in (1e-1, 1e-2, 1e-3, 1e-4, 1e-5):
        with contextlib.ExitStack() as stack:
            for op in ("mul.Tensor", "mm", "bmm", "linear_backward", "threshold_backward"):
                stack.enter_context(planted(op, size, in_backward=True))
            stack.enter_context(mock.patch.object(inquiry._Inquiry, "_cure", return_value={}))
            found = mpsshim.compare(lambda: runpy.run_path(path) and None, steps=2)
        assert found.verdict != "unknown", found
        if found.verdict == "agree":
            break
        caught = size
    return caught


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        job = {"cost": cost, "memory": memory, "smallest": smallest}[sys.argv[1]]
        print(json.dumps(job(*(int(word) if word.isdigit() else word for word in sys.argv[2:]))))
