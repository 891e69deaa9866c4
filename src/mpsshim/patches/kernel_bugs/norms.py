"""Batch norm on strided input, and norms and losses whose operands have two dtypes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs import remedies
from mpsshim.patches.kernel_bugs.remedies import GITHUB, HALVES
from mpsshim.pytorch import private_calls, quirks

LOST_VARIANCE = 1e-6  # see variances.py, whose row shares the precheck
_FORWARD = "native_batch_norm _native_batch_norm_legit _batch_norm_with_update"
_BACKWARD = "native_batch_norm_backward batch_norm_backward"
_PARAMETERS = ("weight", "bias", "running_mean", "running_var")


def _batches(call: Call) -> dict[str, Tensor]:
    """The input of a norm and, in backward, the gradient of its output."""
    return {name: call.named[name] for name in ("input", "grad_out") if name in call.named}


def _on_contiguous_batches(call: Call) -> Any:
    results = remedies.again(call, **{k: t.contiguous() for k, t in _batches(call).items()})
    if "out" in call.kwargs:
        return results
    return remedies.with_first(results, remedies.formatted_like(call.named["input"]))


def _has_channels_last(x: Tensor) -> bool:
    if x.dim() == 3:
        return x.mT.is_contiguous()
    layout = remedies.CHANNELS_LAST.get(x.dim())
    return layout is not None and x.is_contiguous(memory_format=layout)


def _backward_on_plain_batches(call: Call) -> Any:
    """With its channels last, a batch is a contiguous one of rank 2, and needs no copy."""
    x, gradient = call.named["input"], call.named["grad_out"]
    shape, strides = x.shape, x.stride()
    if not (x.numel() and _has_channels_last(x)):
        return _on_contiguous_batches(call)
    if gradient.stride() != strides:
        gradient = torch.empty_like(x, dtype=gradient.dtype).copy_(gradient)
    rows = ((x.numel() // shape[1], shape[1]), (shape[1], 1))
    results = remedies.again(call, input=x.as_strided(*rows), grad_out=gradient.as_strided(*rows))
    return remedies.with_first(results, lambda t: t.contiguous().as_strided(shape, strides))


def _has_wider_parameters(call: Call) -> bool:
    dtype, parameters = call.named["input"].dtype, map(call.named.get, _PARAMETERS)
    return dtype in HALVES and any(t is not None and t.dtype is not dtype for t in parameters)


def _on_float32_batches(call: Call) -> Any:
    dtype = call.named["input"].dtype
    results = remedies.functionally(call, **remedies.in_float32(_batches(call)))
    return call.deliver(remedies.with_first(results, lambda t: t.to(dtype)))


def _is_permuted_volume(call: Call) -> bool:
    x = call.named["input"]
    return x.dim() >= 5 and not (x.is_contiguous() or _has_channels_last(x))


def may_hit_layer_norm_fault(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *rest: Any,
    **named: Any,
) -> bool:
    dtype = input.dtype
    return (
        eps <= LOST_VARIANCE
        or (weight is not None and weight.dtype is not dtype)
        or (bias is not None and bias.dtype is not dtype)
    )


def _layer_norm_mixes_dtypes(call: Call) -> bool:
    dtypes = {t.dtype for t in call.named.values() if isinstance(t, Tensor)}
    return len(dtypes) > 1 and _stays_in_half(call)


def _target_has_another_dtype(input: Tensor, target: Tensor, *rest: Any, **named: Any) -> bool:
    return input.dtype is not target.dtype


def _is_not_autocast(call: Call) -> bool:
    """Autocast widens both operands of a loss by itself, unless one is an integer."""
    are_floats = all(call.named[name].is_floating_point() for name in ("self", "target"))
    return not (are_floats and quirks.is_autocasting())


def _promoted(call: Call) -> Tensor:
    x, target = call.named["self"], call.named["target"]
    dtype = torch.result_type(x, target)
    loss: Tensor = remedies.again(call, self=x.to("mps", dtype), target=target.to("mps", dtype))
    return loss.to(x.dtype) if call.name == "aten::huber_loss" else loss  # as on the CPU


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
        "batch_norm_strides",
        "batch norm's backward is wrong, or refuses, for channels-last or permuted input",
        f"{GITHUB}/issues/175189",
        ops=_BACKWARD,
        when=lambda call: not all(t.is_contiguous() for t in _batches(call).values()),
        remedy=_backward_on_plain_batches,
        torch="<2.14",
    ),
    Workaround(
        "batch_norm_3d_strides",
        "batch norm aborts for permuted input of rank 5",
        f"{GITHUB}/issues/190645",
        ops=_FORWARD,
        when=_is_permuted_volume,
        remedy=_on_contiguous_batches,
        torch="<2.15",
    ),
    Workaround(
        "batch_norm_dtypes",
        "batch norm aborts for half input and float32 statistics",
        f"{GITHUB}/issues/154887",
        ops=f"{_FORWARD} {_BACKWARD}",
        when=_has_wider_parameters,
        remedy=_on_float32_batches,
        torch="<2.15",
    ),
    _widened(
        "layer_norm_dtypes",
        "layer norm is wrong, or aborts, for half input and a float32 weight",
        f"{GITHUB}/issues/190054",
        functions="layer_norm native_layer_norm",
        precheck=may_hit_layer_norm_fault,
        when=_layer_norm_mixes_dtypes,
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
    Workaround(
        "loss_dtypes",
        "a regression loss aborts for a target of another dtype",
        f"{GITHUB}/issues/198738",
        functions=private_calls.REGRESSION_LOSSES,
        precheck=_target_has_another_dtype,
        when=_is_not_autocast,
        remedy=_promoted,
        torch="<2.15",
    ),
)
