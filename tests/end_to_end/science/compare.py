"""Print what a program measures on the CPU and on `mps`: `compare.py PROGRAM PATCH`.

The libraries that choose `exact` do so for the whole process, so tests run them through this.
"""

import importlib
import json
import sys

import mpsshim
from mpsshim.recording import events


def on_mps(program, mode):
    """The figure, and the patches that the report names for choosing `exact`."""
    events.clear()
    with mpsshim.float64(mode):
        figure = program.measure("mps")
    return figure, [e.patch for e in mpsshim.report().events if e.what == "chose exact float64"]


def main(name, patch):
    program = importlib.import_module(name)
    results = {"cpu": program.measure("cpu"), "auto": on_mps(program, "auto")}
    mpsshim.disable(patch, "gpytorch")  # BoTorch imports it
    results |= {"off": on_mps(program, "auto"), "exact": on_mps(program, "exact")}
    if results["off"][1] == ["default_dtype"]:  # as MACE's calculator sets it
        results["off"] = on_mps(program, "narrow")
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
