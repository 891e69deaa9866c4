"""A worker of `run.py`: prints by how many MiB the peak memory grew."""

import os
import resource
import sys

import torch


def peak():
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def move(layers):
    linear = (torch.nn.Linear(1024, 1024, bias=False, dtype=torch.float64) for _ in range(layers))
    model, before = torch.nn.Sequential(*linear), peak()
    (model if os.environ["MPSSHIM"] == "1" else model.float()).to("mps")
    return peak() - before


def repeat(count):
    x, before = torch.ones(8, dtype=torch.float64), 0
    for step in range(count + 1000):
        x.to("mps")
        before = peak() if step == 1000 else before
    return peak() - before


if __name__ == "__main__":
    print({"move": move, "repeat": repeat}[sys.argv[1]](int(sys.argv[2])))
