"""Find torch's Python functions by the arguments in their schemas, so that no list is typed out."""

import functools
import re
import types
from collections.abc import Iterator
from pathlib import Path

import torch

from mpsshim.pytorch import internals
from mpsshim.pytorch.internals import NATIVE_FUNCTIONS, NATIVE_NN_FUNCTIONS, Place

_ARITHMETIC = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
OPERATORS = [
    name
    for name in (
        *(f"__{side}{op}__" for op in _ARITHMETIC.split() for side in ("", "r", "i")),
        *(f"__{op}__" for op in ("eq", "ne", "lt", "le", "gt", "ge")),
    )
    if hasattr(torch.Tensor, name)
]
_POINTWISE_TAG = re.compile(r"\n  tags: [^\n]*pointwise")
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType)
_PREFIXES = {"linalg_": torch.linalg, "special_": torch.special, "fft_": torch.fft}
_WITHOUT_SCHEMA: list[Place] = [
    *((torch, name) for name in ("tensor", "as_tensor", "asarray")),
    (torch.Tensor, "new_tensor"),
]


@functools.cache
def schemas() -> list[str]:
    """Every aten schema up to its arrow, as in `sum.dim(Tensor self, ScalarType? dtype=None)`."""
    if entries := _declarations():  # faster than asking the live registry
        lines = [entry.partition("\n")[0] for entry in entries]
    else:
        lines = [s[6:] for s in map(str, internals.all_schemas()) if s.startswith("aten::")]
    return [line.partition(" -> ")[0] for line in lines]


@functools.cache
def pointwise_names() -> frozenset[str]:
    """The ops that torch's table tags as pointwise; none if this torch ships no table."""
    tagged = (entry for entry in _declarations() if _POINTWISE_TAG.search(entry))
    return frozenset(entry.partition("(")[0].partition(".")[0] for entry in tagged)


def _declarations() -> list[str]:
    table = Path(torch.__file__).parents[1] / "torchgen/packaged/ATen/native/native_functions.yaml"
    return table.read_text("utf-8").split("\n- func: ")[1:] if table.exists() else []


@functools.cache
def op_names(pattern: str) -> frozenset[str]:
    """The ops with an overload whose arguments match a regular expression."""
    search = re.compile(pattern).search
    return frozenset(s.partition("(")[0].partition(".")[0] for s in schemas() if search(s))


def taking(argument: str) -> list[Place]:
    """The public functions and tensor methods that have an argument of this name."""
    found = list(named(op_names(rf" {argument}[=,)]")))
    return (
        list(dict.fromkeys(found + _WITHOUT_SCHEMA)) if argument in ("dtype", "device") else found
    )


def named(ops: frozenset[str], internal: bool = False) -> Iterator[Place]:
    """The functions that call these ops. `internal` adds those that torch's own Python calls."""
    functional = vars(torch.nn.functional)
    for op in sorted(ops):
        if op.startswith("__") or (op.startswith("_") and not internal):
            continue
        places: list[Place] = [(torch, op), (torch.Tensor, op)]
        if functional.get(op) is not vars(torch).get(op):  # a re-export is rebound
            places.append((torch.nn.functional, op))
        places += [(m, op.removeprefix(p)) for p, m in _PREFIXES.items() if op.startswith(p)]
        if internal and getattr(NATIVE_NN_FUNCTIONS, op, None) is not functional.get(op):
            places.append((NATIVE_NN_FUNCTIONS, op))
        public = vars(torch).get(op)
        if isinstance(public, types.FunctionType) or (internal and public is None):
            places.append((NATIVE_FUNCTIONS, op))  # where a Python function such as `norm` ends up
        for owner, name in places:
            lookup = vars(torch).get(name) if owner is torch else getattr(owner, name, None)
            if isinstance(lookup, _NATIVE):
                yield owner, name
