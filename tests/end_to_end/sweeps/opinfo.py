"""Sweep PyTorch's OpInfo database on `mps` against the CPU: opinfo.py float32|float64 [OP ...]

Under MPSSHIM_FLOAT64=exact the reference is true float64, and dtypes and devices are compared too.
Otherwise the reference is narrowed first.
"""

import itertools
import os
import signal
import subprocess
import sys
import warnings

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_utils import set_rng_seed
from torch.utils._pytree import tree_leaves, tree_map

SAMPLES, SECONDS_PER_OP, START, MATCH = 3, 60, "OPINFO_WORKER_START", "match"
EXACT = os.environ.get("MPSSHIM_FLOAT64") == "exact"
NARROW = {} if EXACT else {torch.float64: torch.float32, torch.complex128: torch.complex64}
# Reasons to leave an op out. A partial view reads storage outside its tensor, which .to() does not carry.
LEFT_OUT = "sparse", "jiterator", "partial_views"
# OpInfo hides random draws behind a saved RNG state; unhidden, they show which results are random.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def narrow(x):
    if isinstance(x, torch.Tensor):
        return x.detach().to("cpu").to(narrow(x.dtype), copy=True).requires_grad_(x.requires_grad)
    return NARROW.get(x, x) if isinstance(x, torch.dtype) else x


def to_mps(x):
    return (
        x.detach().to("mps").requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x
    )


def evaluate(op, sample, device):
    """The op's results, then the gradients of its inputs."""
    args, kwargs = tree_map(
        to_mps if device == "mps" else narrow, ([sample.input, *sample.args], sample.kwargs)
    )
    if "device" in kwargs:
        kwargs["device"] = device
    if op.name == "tensor_split":
        args[1] = sample.args[0]  # every backend wants these indices on the CPU
    results = tree_leaves(op(*args, **kwargs))
    inputs, outputs = (
        [x for x in tree_leaves(xs) if getattr(x, "requires_grad", False)]
        for xs in ((args, kwargs), results)
    )
    if (
        inputs and outputs
    ):  # abs() makes the loss independent of the signs that a decomposition picks
        loss = sum(y.to_dense().abs().sum() for y in outputs)
        results += torch.autograd.grad(loss, inputs, allow_unused=True)
    return results


def assert_exact(op, sample, actual, expected, shape_only):
    names_device = "device" in sample.kwargs or isinstance(sample.input, torch.Tensor)
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(wanted, torch.Tensor):
            assert got.dtype is wanted.dtype, f"{got.dtype} for {wanted.dtype}"
            assert got.is_mps or op.name == "to" or not names_device, "left the device"
            if not shape_only and got.dtype in (torch.float64, torch.complex128):
                torch.testing.assert_close(
                    got.cpu(), wanted, rtol=1e-12, atol=1e-12, equal_nan=True
                )


def check(op, dtype):
    """MATCH, a reason to leave the op out, or the cause of its failure."""
    if reason := next((r for r in LEFT_OUT if r in op.name + op.variant_test_name), None):
        return reason
    set_rng_seed(0)
    grad, stage = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu"), "cpu"
    try:
        for sample in itertools.islice(op.sample_inputs_func(op, "cpu", dtype, grad), SAMPLES):
            stage, rng = "cpu", torch.get_rng_state()
            expected = evaluate(op, sample, "cpu")
            shape_only = (
                "empty" in op.name
                or op.name.startswith("resize")
                or not rng.equal(torch.get_rng_state())
            )
            if any(getattr(x, "layout", torch.strided) != torch.strided for x in expected):
                return "sparse"
            stage = "mps"
            actual = evaluate(op, sample, "mps")
            stage = "differs"
            pair = tree_map(
                (lambda x: list(getattr(x, "shape", ()))) if shape_only else narrow,
                (actual, expected),
            )
            torch.testing.assert_close(*pair, rtol=1e-3, atol=1e-4, equal_nan=True)
            if EXACT:
                assert_exact(op, sample, actual, expected, shape_only)
    except Exception as e:
        return f"{stage}: {type(e).__name__}: {' '.join(str(e).split())[:200]}"
    return MATCH


def sweep(count):
    """Yield verdicts from a rerun of this command line (Metal does not survive a fork), restarted after a crash."""
    done = 0
    while done < count:
        worker = subprocess.Popen(
            [sys.executable, *sys.orig_argv[1:]],
            env={**os.environ, START: str(done)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for line in worker.stdout:
            if line.startswith(START):
                done += 1
                yield line.removeprefix(START).strip()
        worker.wait()
        if done < count:
            done += 1
            yield f"crashed or hung: exit code {worker.returncode}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dtype, names, verdicts = (
        {"float32": torch.float32, "float64": torch.float64}[sys.argv[1]],
        sys.argv[2:],
        [],
    )
    ops = [
        op
        for op in database.op_db
        if dtype in op.supported_dtypes("cpu") and (not names or op.name in names)
    ]
    if START in os.environ:
        for op in ops[int(os.environ[START]) :]:
            signal.alarm(SECONDS_PER_OP)
            print(f"\n{START}", check(op, dtype), flush=True)
        sys.exit()
    for verdict, op in zip(sweep(len(ops)), ops, strict=False):
        verdicts.append(verdict)
        if verdict not in (MATCH, *LEFT_OUT):
            print(f"{op.name}.{op.variant_test_name}".rstrip("."), verdict, sep=": ", flush=True)
    matched, total = verdicts.count(MATCH), sum(v not in LEFT_OUT for v in verdicts)
    print("left out:", ", ".join(f"{verdicts.count(r)} {r}" for r in LEFT_OUT))
    print(f"{matched}/{total} ops match")
    sys.exit(not 0 < matched == total)
