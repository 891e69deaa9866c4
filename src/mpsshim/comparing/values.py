"""Find the numbers in what a program returns or computes, and sketch them, unseen by the program."""

import dataclasses
import numbers
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpsshim.comparing import sketches
from mpsshim.comparing.sketches import Sketch
from mpsshim.dtypes.hosted.tensor import Hosted
from mpsshim.pytorch import internals, operands
from mpsshim.pytorch.operands import CPU

_LONGEST_RECORD = 32  # in a list up to this long, each number may mean something else
_DEEPEST = 20  # a container may hold itself


def is_on_gpu(value: object) -> bool:
    """Whether the program takes this for a tensor on `mps`."""
    with internals.without_torch_function():
        return isinstance(value, Hosted) or (isinstance(value, Tensor) and value.is_mps)


def sketch(value: Any) -> Sketch | None:
    """None for what has no values to look at."""
    array = _values_of(value) if isinstance(value, Tensor) else np.asarray(value)
    if array is None or array.dtype.kind not in "biufc":
        return None
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    return sketches.of(array.astype(np.float64, copy=False))


def leaves(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The parts of a result that are no containers, each with the expression that gives it."""
    parts: Any = None
    if isinstance(value, torch.nn.Module):
        parts = ((f".{name}", t) for name, t in value.state_dict().items())
    elif isinstance(value, Mapping) or (hasattr(value, "columns") and hasattr(value, "items")):
        parts = ((f"[{key!r}]", item) for key, item in value.items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = ((f".{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value))
    elif isinstance(value, (types.SimpleNamespace, torch.distributions.Distribution)):
        parts = ((f".{name}", item) for name, item in vars(value).items())
    elif isinstance(value, (set, frozenset)):
        value = sorted(value, key=repr)
    elif not isinstance(value, (Tensor, np.generic, type)) and hasattr(value, "__array__"):
        value = np.asarray(value)
        value = value.tolist() if value.dtype.kind in "OUS" else value
    elif hasattr(value, "toarray"):  # a sparse matrix of SciPy's
        value = value.toarray()
    if isinstance(value, (list, tuple)):
        if len(value) > _LONGEST_RECORD and all(isinstance(v, numbers.Complex) for v in value):
            value = np.array(value)
        else:
            parts = ((f"[{index}]", item) for index, item in enumerate(value))
    if parts is None or depth == _DEEPEST:
        yield path, value
    else:
        for suffix, part in parts:
            yield from leaves(part, path + suffix, depth + 1)


def is_numeric(leaf: object) -> bool:
    return isinstance(leaf, (Tensor, np.ndarray, np.generic, numbers.Number))


def _values_of(t: Tensor) -> Any:
    """A float64 copy: `numpy()` would stop the tensor itself from being resized."""
    with internals.without_torch_function(), internals.without_dispatch_modes():
        if not operands.has_values(t):
            if t.layout is torch.strided or t.is_nested or t.is_meta:
                return None
            t = internals.plain_to(t.detach(), CPU).to_dense()
        if t.is_quantized:
            return None
        wide = torch.complex128 if t.is_complex() else torch.float64
        on_cpu = internals.plain_to(t.detach(), CPU)  # a Mac cannot widen as it copies
        return internals.TensorBase.numpy(internals.plain_to(on_cpu, wide, copy=True))
