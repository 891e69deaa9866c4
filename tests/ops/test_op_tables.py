"""Every name in a table of ops exists: a misspelt one would match nothing, in silence."""

import ast
import importlib
import inspect
import pkgutil

import pytest
import torch
from helpers import TORCH

from mpsshim.base import versions
from mpsshim.checking import answers, patterns
from mpsshim.dtypes.hosted import op_table, placement
from mpsshim.ops import decompositions, forced, workarounds
from mpsshim.patches import BUILT_IN, missing_ops
from mpsshim.patches.cuda import namespace
from mpsshim.patches.device_align import calls, repair
from mpsshim.patches.narrow_float64 import promotion
from mpsshim.pytorch import internals, kernels

# Names that only these releases of torch have.
OF_SOME_RELEASES = {"is_tf32_supported": ">=2.7", "cholesky": "<2.14"}

ATEN = {
    name.removeprefix("aten::").partition(".")[0]
    for name in internals.all_ops()
    if name.startswith("aten::")
}
ROWS = [
    row
    for patch in BUILT_IN
    if patch.package == "torch"
    for row in getattr(importlib.import_module(patch.code), "ROWS", ())
]
WHOLE_NAMES = {
    "our decompositions": decompositions._OURS,
    "torch's decompositions": decompositions._FROM_TORCH,
    "needed by the CPU fallback": forced._NEEDED_BY_THE_FALLBACK,
    "promoting ops": promotion.OF_SEVERAL_TENSORS | promotion._LIKE_POINTWISE,
    "no single answer": answers._NO_SINGLE_ANSWER,
    "never aligned": calls._NEVER_ALIGNED,
    "recurrent": calls._RECURRENT,
    "operands that stay": repair._STAY,
    "packed": repair._PACKED,
}
PARTS_OF_NAMES = {
    "private functions": calls._PRIVATE,
    "uncheckable": patterns._NO_VALUES + patterns._READS_STORAGE,
}


def expected_here(names):
    return {name for name in names if versions.torch_is(OF_SOME_RELEASES.get(name, ""))}


@pytest.mark.parametrize("table", WHOLE_NAMES)
def test_each_name_is_an_op(table):
    assert not expected_here(WHOLE_NAMES[table]) - ATEN


@pytest.mark.parametrize("table", PARTS_OF_NAMES)
def test_each_part_of_a_name_matches_an_op(table):
    parts = expected_here(PARTS_OF_NAMES[table])
    assert not [part for part in parts if not any(part in name for name in ATEN)]


def test_the_tables_of_workarounds_were_found():
    assert {"sort ignores strides", "integer convolution"} <= {row.fault for row in ROWS}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_each_name_in_a_workaround_reaches_something(row):
    for op in expected_here(row.ops.split()):
        overloads = workarounds.overloads_of(op)
        assert overloads and all(map(internals.is_op, overloads)), op
    for path in row.functions.split():
        assert callable(pkgutil.resolve_name(f"torch.{path}"))


def test_each_decomposition_is_found_for_its_op():
    def is_found(name):
        overloads = map(kernels.resolve, kernels.overloads(f"aten::{name}"))
        return any(map(decompositions.find, overloads))

    names = expected_here({*decompositions._OURS, *decompositions._FROM_TORCH})
    if versions.torch_is("<2.6"):  # the ops exist, but torch has no decomposition of them yet
        names -= {"max_unpool2d", "max_unpool3d"}
    assert not [name for name in names if not is_found(name)]


def test_the_overloads_that_are_missing_with_their_op_exist():
    assert all(internals.is_op(f"aten::{name}") for name in missing_ops._SENT_TO_THE_CPU)
    for pair in missing_ops._MISSING_WITH_THEIR_OP.items():
        assert all(map(internals.is_op, pair))


def test_each_name_in_the_hosted_tensors_tables_is_a_function_or_an_attribute():
    tables = [t for name, t in vars(placement).items() if name.isupper() and isinstance(t, set)]
    names = {name.partition(".")[0] for table in tables for name in table}
    owners = (torch, torch.Tensor, torch.nn.functional, torch._C._nn)
    known = ATEN.union(*map(dir, owners))
    assert tables and not [n for n in expected_here(names) if not {n, f"__{n}__"} & known]


def test_each_cuda_function_that_is_answered_exists():
    names = expected_here(" ".join([*namespace._ANSWERS, *namespace._AVAILABILITY]).split())
    assert not [name for name in names if not hasattr(torch.cuda, name)]


@pytest.mark.skipif(TORCH != 13, reason="other releases lack some of them")
def test_each_name_in_the_hosted_op_table_stands_for_a_function():
    tree = ast.parse(inspect.getsource(op_table))
    calls = (n for n in ast.walk(tree) if getattr(getattr(n, "func", 0), "id", "") == "implements")
    names = [a.value for call in calls for a in call.args if isinstance(a, ast.Constant)]
    assert names and [name for name in names if not list(op_table._named(name))] == []
