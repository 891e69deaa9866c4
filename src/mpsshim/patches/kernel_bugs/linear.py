"""Faults of `linear` and its backward. The call is too common for a kernel, so it is wrapped."""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs import batches, remedies
from mpsshim.patches.kernel_bugs.remedies import GITHUB
from mpsshim.patching import pause

_LINEAR = "nn.functional.linear"
_INT32_MAX = 2**31 - 1
_EXPANDED_GRADIENT = "linear with one output loses an expanded gradient"


def _may_hit_linear_fault(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    shape, product = weight.shape, prod(input.stride())
    if type(product) is int and product > _INT32_MAX:  # the compiler's sizes are symbolic
        return True
    return len(shape) != 2 or shape[0] == 1 or shape[1] == 0


def _has_overflowing_strides(call: Call) -> bool:
    """Whether the strides are huge and not the standard ones, on axes of size 1 too."""
    x = call.named["input"]
    if not batches.exceeds(x.stride(), _INT32_MAX):
        return False
    return bool(x.stride() != tuple(prod(x.shape[d + 1 :]) for d in range(x.dim())))


def _with_standard_strides(call: Call) -> Any:
    copy = call.named["input"].clone(memory_format=torch.contiguous_format)
    return remedies.again(call, input=copy)


def _is_strided(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return not all(t is None or t.is_contiguous() for t in (input, weight, bias))


def _as_matmul(call: Call) -> Tensor:
    product: Tensor = call.named["input"].matmul(call.named["weight"].t())
    bias = call.named["bias"]
    return product if bias is None else product + bias.to(product.dtype)


def _with_contiguous_gradient(call: Call) -> Tensor:
    result: Tensor = call.native(*call.args, **call.kwargs)
    if (node := result.grad_fn) is not None:
        node.register_prehook(_make_contiguous)
    return result


def _make_contiguous(gradients: tuple[Tensor | None]) -> tuple[Tensor] | None:
    (gradient,) = gradients
    if pause.is_on or gradient is None or gradient.is_contiguous():
        return None
    remedies.record("aten::linear_backward", _EXPANDED_GRADIENT)
    return (gradient.contiguous(),)


_prechecked = partial(Workaround, functions=_LINEAR, precheck=_may_hit_linear_fault)
ROWS = (
    _prechecked(
        "linear_one_output",
        _EXPANDED_GRADIENT,
        f"{GITHUB}/pull/189565",
        when=lambda call: call.named["weight"].shape[:-1] == (1,),
        remedy=_with_contiguous_gradient,
        records_itself=True,
        torch=">=2.5",
        macos_from=(15, 0),
    ),
    _prechecked(
        "linear_vector_weight",
        "linear aborts in backward for a 1-D weight",
        f"{GITHUB}/issues/187988",
        when=lambda call: call.named["weight"].dim() == 1,
        remedy=_as_matmul,
        torch="<2.15",
    ),
    _prechecked(
        "linear_no_features",
        "linear aborts for zero input features",
        f"{GITHUB}/issues/190050",
        when=lambda call: call.named["weight"].shape[1:] == (0,),
        remedy=_as_matmul,
        torch=">=2.8,<2.15",
        macos_from=(15, 0),
    ),
    _prechecked(
        "linear_huge_strides",
        "linear aborts where the input's strides multiply past 2^31",
        f"{GITHUB}/issues/113586",
        when=_has_overflowing_strides,
        remedy=_with_standard_strides,
    ),
    Workaround(
        "linear_strides",
        "linear is wrong, or aborts, for a non-contiguous operand",
        f"{GITHUB}/issues/161641",
        functions=_LINEAR,
        precheck=_is_strided,
        remedy=partial(remedies.on_contiguous, ("input", "weight", "bias")),
        torch="==2.8.*",
        macos_from=(15, 0),
    ),
)
