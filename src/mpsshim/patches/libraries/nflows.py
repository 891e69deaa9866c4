"""nflows' normal distributions keep `_log_z` in float64; on MPS it becomes float32.

Without it: "Cannot convert a MPS Tensor to float64 dtype" when a flow is moved to MPS, or built
under a default device (nflows 0.14). Reported in https://github.com/sbi-dev/sbi/pull/912.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes import policy
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals
from mpsshim.pytorch.operands import MPS

_CLASSES = ("StandardNormal", "ConditionalDiagonalNormal", "DiagonalNormal")
_MODULE = "nflows.distributions.normal"


def apply(edits: Edits) -> None:
    policy.prepare(edits)
    normal = importlib.import_module(_MODULE)
    for cls in (getattr(normal, name) for name in _CLASSES):
        edits.wrap(cls, "__init__", _init)
        edits.wrap(cls, internals.CONVERT_STATE, _convert_state)


def probe() -> None:
    normal = importlib.import_module(_MODULE).StandardNormal([2])
    x = torch.ones(1, 2)
    expected = normal.log_prob(x)
    torch.testing.assert_close(normal.to("mps").log_prob(x.to("mps")).cpu(), expected)


def _init(init: Callable[..., None], distribution: Any, /, *args: Any, **kwargs: Any) -> None:
    if not torch.empty(0, dtype=torch.uint8).is_mps:  # the default device, however it was set
        return init(distribution, *args, **kwargs)
    with torch.device("cpu"):
        init(distribution, *args, **kwargs)
    names = {id(t): name for name, t in distribution.named_buffers(recurse=False)}
    internals.convert_state(
        distribution, lambda t: policy.move(t, MPS, "nflows", names.get(id(t))), recurse=False
    )
    return None


def _convert_state(
    apply: Any, distribution: Any, /, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
) -> Any:
    def converting(t: Tensor) -> Tensor:
        try:
            return fn(t)
        except TypeError as error:
            if t is not getattr(distribution, "_log_z", None) or not policy.is_refusal(error):
                raise
        return policy.move(t, MPS, "nflows", "_log_z")

    return apply(distribution, converting, *args, **kwargs)
