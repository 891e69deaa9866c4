"""Batch norm on strided input, and norms and losses whose weights have another dtype."""

from functools import partial
from typing import Any

from torch import Tensor

from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs import remedies
from mpsshim.patches.kernel_bugs.remedies import GITHUB, HALVES
from mpsshim.pytorch import private_calls, quirks

_BATCH_NORM = (
    "native_batch_norm _native_batch_norm_legit _batch_norm_with_update "
    "native_batch_norm_backward batch_norm_backward"
)
_PARAMETERS = ("weight", "bias", "running_mean", "running_var")


def _batches(call: Call) -> dict[str, Tensor]:
    """The input of a norm and, in backward, the gradient of its output."""
    return {name: call.named[name] for name in ("input", "grad_out") if name in call.named}


def _on_contiguous_batches(call: Call) -> Any:
    results = remedies.functionally(call, **{k: t.contiguous() for k, t in _batches(call).items()})
    restore = remedies.formatted_like(call.named["input"])
    return call.deliver(remedies.with_first(results, restore))


def _has_wider_parameters(call: Call) -> bool:
    dtype, parameters = call.named["input"].dtype, map(call.named.get, _PARAMETERS)
    return dtype in HALVES and any(t is not None and t.dtype is not dtype for t in parameters)


def _on_float32_batches(call: Call) -> Any:
    dtype = call.named["input"].dtype
    results = remedies.functionally(call, **remedies.in_float32(_batches(call)))
    return call.deliver(remedies.with_first(results, lambda t: t.to(dtype)))


def _layer_norm_mixes_dtypes(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *rest: Any,
    **named: Any,
) -> bool:
    dtype = input.dtype
    return (weight is not None and weight.dtype is not dtype) or (
        bias is not None and bias.dtype is not dtype
    )


def _loss_mixes_dtypes(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *rest: Any, **named: Any
) -> bool:
    return weight is not None and weight.dtype is not input.dtype and not target.is_floating_point()


def _stays_in_half(call: Call) -> bool:
    """Whether an operand is in half precision, which autocast would widen by itself."""
    has_half = any(isinstance(t, Tensor) and t.dtype in HALVES for t in call.named.values())
    return has_half and not quirks.is_autocasting()


def _in_float32(call: Call) -> Any:
    dtype = call.named["input" if "input" in call.named else "self"].dtype
    results = remedies.again(call, **remedies.in_float32(call.named))
    return remedies.with_first(results, lambda t: t.to(dtype))


_widened = partial(Workaround, when=_stays_in_half, remedy=_in_float32)
ROWS = (
    Workaround(
        "batch_norm_strides batch_norm_3d_strides",
        "batch norm is wrong, or aborts, for channels-last or permuted input",
        f"{GITHUB}/issues/175189",
        ops=_BATCH_NORM,
        when=lambda call: not all(t.is_contiguous() for t in _batches(call).values()),
        remedy=_on_contiguous_batches,
        torch="<2.15",
    ),
    Workaround(
        "batch_norm_dtypes",
        "batch norm aborts for half input and float32 statistics",
        f"{GITHUB}/issues/154887",
        ops=_BATCH_NORM,
        when=_has_wider_parameters,
        remedy=_on_float32_batches,
        torch="<2.12",
    ),
    _widened(
        "layer_norm_dtypes",
        "layer norm is wrong, or aborts, for half input and a float32 weight",
        f"{GITHUB}/issues/190054",
        functions="layer_norm native_layer_norm",
        precheck=_layer_norm_mixes_dtypes,
        torch="<2.14",
    ),
    _widened(
        "nll_loss_dtypes",
        "nll_loss aborts in backward for a weight of another dtype",
        f"{GITHUB}/issues/144170",
        functions=private_calls.NLL_LOSSES,
        precheck=_loss_mixes_dtypes,
        torch="<2.7",
    ),
)
