"""Kernels that get a variance wrong: a long one, or a small one in layer norm."""

import math
from typing import Any

from torch import Tensor

from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs import norms, remedies
from mpsshim.patches.kernel_bugs.remedies import GITHUB
from mpsshim.pytorch import quirks

_LONG_REDUCTION = 65536  # with a margin: the report has 3.7 million
_SCALE = 2.0**20  # exact, and enough for a variance of 1e-18


def _dims(call: Call) -> list[int]:
    return list(call.named["dim"] or range(call.named["self"].dim()))


def _is_long(call: Call) -> bool:
    x = call.named["self"]
    if x.numel() < _LONG_REDUCTION or not x.is_floating_point():
        return False
    return math.prod(map(x.size, _dims(call))) >= _LONG_REDUCTION


def _in_two_passes(call: Call) -> Any:
    x, dims, correction = call.named["self"], _dims(call), call.named["correction"]
    wide = x.float()
    mean = wide.mean(dims, keepdim=True)
    freedom = max(x.numel() // mean.numel() - (1 if correction is None else correction), 0)
    variance = (wide - mean).square_().sum(dims, keepdim=call.named["keepdim"]) / freedom
    spread = (variance.sqrt() if "std" in call.name else variance).to(x.dtype)
    return (spread, mean.view_as(spread).to(x.dtype)) if call.name.endswith("_mean") else spread


def _magnified(call: Call) -> Tensor:
    """Centre the rows and magnify them, and `eps` with them, which changes no layer norm."""
    named = {**call.named, **(widened := remedies.in_float32(call.named))}
    x, shape = named["input"], named["normalized_shape"]
    dims = list(range(-(1 if isinstance(shape, int) else len(shape)), 0))
    changes = {"input": (x - x.detach().mean(dims, keepdim=True)) * _SCALE}
    result: Tensor = remedies.again(call, **{**widened, **changes}, eps=named["eps"] * _SCALE**2)
    return result if quirks.is_autocasting() else result.to(call.named["input"].dtype)


ROWS = (
    Workaround(
        "long_variance",
        "var and std are sometimes wrong over many values",
        f"{GITHUB}/issues/197235",
        ops=" ".join(f"{op}.correction" for op in ("var", "std", "var_mean", "std_mean")),
        when=_is_long,
        remedy=_in_two_passes,
        torch="<2.15",
        macos_from=(27, 0),
    ),
    Workaround(
        "layer_norm_variance",
        "layer norm takes a variance below 1e-6 for zero, which matters if eps is no larger",
        f"{GITHUB}/issues/190491",
        functions="layer_norm",
        precheck=norms.may_hit_layer_norm_fault,
        when=lambda call: (
            call.named["eps"] <= norms.LOST_VARIANCE and call.named["input"].is_floating_point()
        ),
        remedy=_magnified,
        torch=">=2.8,<2.14",
    ),
)
