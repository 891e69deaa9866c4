"""Replay what PyTorch's Mac CI records as failing: mac_record.py [--exhaustive]

The record is read from the installed wheel's torch/testing, which is the same on Linux and macOS.
Prints JSON: for each op and dtype, how it fails with no patch, and how with the default ones.
The kinds of failure are model-labelled, from the comments beside the record.
"""

import ast
import contextlib
import itertools
import json
import linecache
import re
import sys
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import mpsshim
from mpsshim import simulator

MACOS = 26.0
DTYPES = [
    "float32",
    "float16",
    "bfloat16",
    "int64",
    "bool",
    "complex64",
    "int32",
    "int16",
    "int8",
    "uint8",
]
MOST_SAMPLES, FEW_SAMPLES = 60, 3
# Tests of a plain call; the others are about out=, error wording, references or metadata.
PLAIN_TESTS = {None, "test_output_match", "test_output_grad_match", "test_noncontiguous_samples"}
# Listed for a reason that is no failure of a kernel: undefined order, tolerance, randomness or the harness.
EXCUSED = {
    *[
        "argsort",
        "sort",
        "msort",
        "topk",
        "pca_lowrank",
        "svd_lowrank",
        "__rpow__",
        "resize_",
        "resize_as_",
    ],
    *["as_stridedpartial_views", "logcumsumexp", "randint", "randint_like", "bincount"],
    *(f"nn.functional.{name}" for name in ("grid_sample", "pairwise_distance")),
    "nn.functional.multi_head_attention_forward",
    "nn.functional.scaled_dot_product_attention",
}
UNDEFINED_FOR_COMPLEX = {
    *["argsort", "sort", "msort", "topk", "pca_lowrank", "svd_lowrank", "resize_", "resize_as_"],
    *("as_stridedpartial_views", "logcumsumexp"),
}
# In a table of mixed causes, those whose comment names a refusal, a missing op or a wrong value.
REAL = {"addr", "arange", "linalg.matrix_rank", "nn.functional.dropout"}
REAL_IN_BACKWARD = {
    *["_segment_reduce", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"],
    *("linalg.householder_product", "linalg.matrix_rank"),
}
HALVES = (torch.float16, torch.bfloat16)


def database():
    """op_db, and the place where each of its decorators was written."""
    from torch.testing._internal import common_utils
    from torch.testing._internal.opinfo import core

    common_utils.MACOS_VERSION = MACOS
    places, init = {}, core.DecorateInfo.__init__

    def remember(self, *args, **kwargs):
        frame = sys._getframe(1)
        places[id(self)] = (self, frame.f_code.co_filename, frame.f_lineno)
        init(self, *args, **kwargs)

    core.DecorateInfo.__init__ = remember
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db, places


def tables():
    """The literal tables of common_mps.py, by name and by whether they are about gradients."""
    path, found = Path(torch.__file__).parent / "testing/_internal/common_mps.py", {}
    for function in ast.walk(ast.parse(path.read_text("utf-8"))):
        for node in function.body if isinstance(function, ast.FunctionDef) else []:
            is_assignment = isinstance(node, (ast.Assign, ast.AnnAssign))
            if is_assignment and isinstance(node.value, (ast.Dict, ast.Set)):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                value = eval(ast.unparse(node.value), {"torch": torch})
                found[target.id, "grad" in function.name] = value
    return found


def comment_above(file, line):
    """The nearest comment, which often heads a run of decorators."""
    found = []
    for number in range(line - 1, line - 25, -1):
        text = linecache.getline(file, number).strip()
        starts_list = re.match(r"(skips|decorators)=|\w*Info\($", text)
        if text.startswith("#"):
            found.insert(0, text.lstrip("# "))
        elif found or (starts_list and not text.startswith("Decorate")):
            break
    return " ".join(found)


def names_a_failure(comment, op):
    if re.search(
        r"implemented for|currently impl|float64|ComplexDouble|[Cc]rash|segfault", comment
    ):
        return True
    if re.search(r"ULP|accuracy|high errors|rtol|rounding|precision", comment):
        return False
    if re.search(r"are not (close|equal)|do not match|mismatch", comment):
        return op.variant_test_name != "with_dtype"  # float32 gradients that went through float16
    return bool(
        re.search(r"Error|Exception|not support|[Oo]nly|failed assertion|[Aa]bort", comment)
    )


def is_decorated_as_failing(op, dtype, places):
    for info in (d for d in op.decorators if id(d) in places and d.active_if):
        is_for_mac = info.device_type == "mps" or info.cls_name == "TestConsistency"
        is_plain = info.cls_name in (None, "TestCommon", "TestConsistency")
        # A decorator with no dtypes, on a test of many dtypes, speaks for float32 only.
        applies = dtype in (info.dtypes or [torch.float32]) and info.test_name in PLAIN_TESTS
        is_expected = any(
            "expectedFailure" in getattr(d, "__qualname__", "") for d in info.decorators
        )
        is_relevant = is_for_mac and is_plain and applies and is_expected
        if is_relevant and names_a_failure(comment_above(*places[id(info)][1:]), op):
            return True
    return False


def is_tabled_as_failing(op, dtype, found):
    key = op.name + op.variant_test_name

    def listed(*names, grad=False):
        entries = (found[name, grad].get(key, ()) for name in names)
        return any(entry is None or dtype in entry for entry in entries)

    if dtype not in op.supported_dtypes("mps"):
        return True
    if has_gradient(op, dtype):
        if dtype not in op.supported_backward_dtypes("mps"):
            return True
        is_tested = dtype in (torch.float32, torch.float16) and key in REAL_IN_BACKWARD
        if is_tested and listed("XFAILLIST_GRAD", "ON_MPS_XFAILLIST", grad=True):
            return True
    if listed("UNIMPLEMENTED_XFAILLIST") and key not in EXCUSED:
        return True
    if listed("UNDEFINED_XFAILLIST", "ON_MPS_XFAILLIST", "SKIPLIST") and key in REAL:
        return True
    is_run = dtype.is_complex and not listed("EMPTY_OPS_SKIPLIST", "SKIPLIST")
    return is_run and key not in found["SUPPORTED_COMPLEX_OPS", False] | UNDEFINED_FOR_COMPLEX


def has_gradient(op, dtype):
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return op.supports_autograd and is_inexact and dtype in op.supported_backward_dtypes("cpu")


def recorded_failures():
    """Each op and dtype that runs on the CPU and is expected to fail on a Mac."""
    (op_db, places), found = database(), tables()
    for op, dtype in itertools.product(op_db, (getattr(torch, name) for name in DTYPES)):
        if dtype not in op.supported_dtypes("cpu") or re.search("sparse|jiterator", op.name):
            continue
        if is_tabled_as_failing(op, dtype, found) or is_decorated_as_failing(op, dtype, places):
            yield op, dtype


def samples(op, dtype):
    torch.manual_seed(0)
    made = op.sample_inputs_func(op, "cpu", dtype, has_gradient(op, dtype))
    return itertools.islice(made, MOST_SAMPLES)


def assert_close(got, wanted, shape_only):
    # The CPU's gradient of a complex `renorm` with p=inf is all NaN, which is no reference.
    if shape_only or (torch.is_tensor(wanted) and wanted.is_complex() and wanted.isnan().all()):
        assert getattr(got, "shape", ()) == getattr(wanted, "shape", ())
        return
    atol = 1e-4
    if getattr(wanted, "dtype", None) in HALVES and wanted.numel():
        # Some CPU kernels add up in half precision, so their error goes with the largest value.
        atol += 4 * torch.finfo(wanted.dtype).eps * wanted.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=atol, equal_nan=True)


def with_fixed_signs(op):
    """The op, with gradients that go through a fixed pattern of signs.

    The sweep's loss sums absolute values, and half precision flips the sign of a result near zero.
    """

    def signs(y):
        pattern = torch.where(torch.arange(y.numel()) % 3 > 0, 1, -1).view(y.shape)
        return (y - y.detach()) + pattern.to(y.dtype).to(y.device)

    def call(*args, **kwargs):
        results = tree_leaves(op(*args, **kwargs))
        return [y.detach() for y in results] + [signs(y) for y in results if y.requires_grad]

    call.name = op.name
    return call


def failure(op, sample):
    """How values or gradients on `mps` differ from the CPU's; None if they do not."""
    import opinfo  # not at the top: it loads op_db, which `database` must be the first to do

    if getattr(sample.input, "dtype", None) in HALVES:
        op = with_fixed_signs(op)
    state = torch.get_rng_state()
    expected = opinfo.evaluate(op, sample, "cpu")
    is_random = not state.equal(torch.get_rng_state())
    try:
        with simulator.surviving_aborts() if simulator.is_running() else contextlib.nullcontext():
            actual = opinfo.evaluate(op, sample, "mps")
        for got, wanted in zip(actual, expected, strict=True):
            assert_close(opinfo.narrow(got), opinfo.narrow(wanted), is_random)
    except (Exception, simulator.SimulatedAbort) as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return None


def first_failure(op, numbered_samples):
    failures = ((index, failure(op, sample)) for index, sample in numbered_samples)
    return next(((index, how) for index, how in failures if how), (None, None))


def replay(exhaustive):
    pairs = list(recorded_failures())
    mpsshim.disable()
    bare = [first_failure(op, enumerate(samples(op, dtype))) for op, dtype in pairs]
    mpsshim.enable()
    for (op, dtype), (failing, how) in zip(pairs, bare, strict=True):
        end = MOST_SAMPLES if exhaustive else max(FEW_SAMPLES, (failing or 0) + 1)
        numbered = enumerate(itertools.islice(samples(op, dtype), end))
        chosen = ((i, s) for i, s in numbered if exhaustive or i < FEW_SAMPLES or i == failing)
        name = f"{op.name}.{op.variant_test_name}".rstrip(".")
        outcome = {"bare": how, "patched": first_failure(op, chosen)[1]}
        yield f"{name} {str(dtype).removeprefix('torch.')}", outcome


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(dict(replay("--exhaustive" in sys.argv))))
