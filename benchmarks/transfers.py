"""A worker of `run.py`: prints the transfers and CPU trips of each OpInfo entry, with backward."""

import itertools
import json
import sys
import warnings
from pathlib import Path

import torch

import mpsshim

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/end_to_end/sweeps"))


def totals():
    counts = mpsshim.simulator.counts()
    trips = sum(event.count for event in mpsshim.report().events if event.kind == "cpu")
    return {"transfers": counts["transfers"], "trips": counts["fallbacks"] + trips}


def sweep():
    import opinfo

    for op in opinfo.database.op_db:
        name = f"{op.name}.{op.variant_test_name}".rstrip(".")
        if torch.float32 not in op.supported_dtypes("cpu") or any(
            w in name for w in opinfo.LEFT_OUT
        ):
            continue
        opinfo.set_rng_seed(0)
        grad = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
        before = totals()
        try:
            samples = op.sample_inputs_func(op, "cpu", torch.float32, grad)
            for sample in itertools.islice(samples, opinfo.SAMPLES):
                opinfo.evaluate(op, sample, "mps")
        except (TypeError, RuntimeError):
            continue  # a refusal, not a missing op
        yield name, {key: count - before[key] for key, count in totals().items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(dict(sweep())))
