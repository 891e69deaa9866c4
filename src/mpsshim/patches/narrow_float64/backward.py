"""Give a float64 CPU scalar its float64 gradient when that gradient arrives on MPS.

Autograd casts in C++, out of the wrappers' reach, so this takes a kernel on `to`. A kernel on the
MPS key would slow every cast. This one stands on a key that is switched on only during backward,
and only in a program that has such a scalar: Metal's kernels call `to` for every float number.
"""

from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes import policy, scalars
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import backward_engine, internals, kernels
from mpsshim.pytorch.operands import CPU

_KEY = "TESTING_ONLY_GenericMode"  # the one key that torch leaves free for a thread-local mode


def install(edits: Edits) -> None:
    internals.require("Python kernels")
    scalars.watch(edits)
    edits.when(facts.SCALAR_NEEDS_GRADIENT, _take_the_key)


def _take_the_key(edits: Edits) -> None:
    kernels.intercept_on_free_key(edits, _KEY, "aten::to.dtype", _cast)
    key = internals.parse_key(_KEY)
    backward_engine.run_inside(edits, lambda: internals.include_key(key))


def _cast(native: Any, t: Tensor, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    """The engine casts a gradient first and moves it later, which it allows for scalars only."""
    if dtype in policy.CLAIMED and type(t) is Tensor and t.is_mps and t.dim() == 0:
        return policy.convert(t, CPU, dtype)
    return native(t, dtype, *args, **kwargs)
