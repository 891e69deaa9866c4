"""Give a float64 CPU tensor its float64 gradient when that gradient arrives on MPS.

Autograd casts in C++, out of the wrappers' reach, so this takes a kernel on `to`. A kernel on the
MPS key would slow every cast. This one stands on a key that is switched on only during backward.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mpsshim.base import versions
from mpsshim.dtypes import policy
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import backward_engine, internals, kernels
from mpsshim.pytorch.operands import CPU

_KEY = "TESTING_ONLY_GenericMode"  # the one key that torch leaves free for a thread-local mode


def install(edits: Edits) -> None:
    internals.require("Python kernels")
    kernels.intercept_on_free_key(edits, _KEY, "aten::to.dtype", _cast)
    backward_engine.run_inside(edits, functools.partial(_key_for, internals.parse_key(_KEY)))


def _key_for(key: Any, outputs: Sequence[Any]) -> Any:
    """Switch the key on, unless MPS holds nothing: CPU kernels cast often, and would be slowed."""
    with internals.without_torch_function():
        starts_on_mps = any(getattr(output, "is_mps", False) for output in outputs)
    if starts_on_mps or (versions.mps_responds() and torch.mps.current_allocated_memory()):
        return internals.include_key(key)
    return None


def _cast(native: Any, t: Tensor, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    """The engine casts a gradient first and moves it later, which it allows for scalars only."""
    if dtype in policy.CLAIMED and type(t) is Tensor and t.is_mps and t.dim() == 0:
        return policy.convert(t, CPU, dtype)
    return native(t, dtype, *args, **kwargs)
