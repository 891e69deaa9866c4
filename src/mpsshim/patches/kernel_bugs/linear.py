"""Faults of `linear` and its backward. The call is too common for a kernel, so it is wrapped."""

import functools
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs import batches, long_products, remedies
from mpsshim.patches.kernel_bugs.long_products import LONG
from mpsshim.patches.kernel_bugs.remedies import GITHUB
from mpsshim.patching import pause
from mpsshim.pytorch import quirks

_LINEAR = "nn.functional.linear"
_INT32_MAX = 2**31 - 1
_MOST_BATCHES = 65536
_EXPANDED_GRADIENT = "linear with one output loses an expanded gradient"


def _may_hit_linear_fault(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """One test for most of the rows. It must not compare the compiler's sizes, which are symbolic."""
    try:
        limit = _safe_input_size(weight.shape, input.stride())
    except TypeError:  # a symbolic size cannot be hashed
        return True
    count = input.numel()
    return type(count) is not int or count >= limit or not weight.is_contiguous()


@functools.lru_cache(1024)  # it costs half as much as the comparisons
def _safe_input_size(weight: torch.Size, strides: tuple[int, ...]) -> int:
    """Below how many elements an input with these strides meets no fault of size."""
    is_ordinary = len(weight) == 2 and 1 < weight[0] < LONG and 0 < weight[1] < LONG
    return weight[1] * LONG if is_ordinary and prod(strides) <= _INT32_MAX else 0


def _meets_long_sum(is_faulty: Callable[[int], bool], call: Call) -> bool:
    x, weight = call.named["input"], call.named["weight"]
    if x.dim() < 2 or weight.dim() != 2 or x.size(-1) != weight.size(1):
        return False
    sizes = (prod(x.shape[:-1]), x.size(-1), weight.size(0))
    return long_products.meets_fault(x, weight, sizes, is_faulty)


def _in_parts(call: Call) -> Any:
    x, weight = call.named["input"], call.named["weight"]
    product = long_products.multiply(x.flatten(0, -2), weight.t()).unflatten(0, x.shape[:-1])
    return _plus_bias(product, call)


def _has_many_batches(call: Call) -> bool:
    x = call.named["input"]
    is_biased_batch = call.named["bias"] is not None and x.dim() > 2
    return is_biased_batch and batches.exceeds([x.size(-3)], _MOST_BATCHES)


def _has_one_row(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    rows = 1 if input.dim() < 2 else input.size(-2)
    return bias is not None and type(rows) is int and rows == 1


def _adding_bias_apart(call: Call) -> Tensor:
    return _plus_bias(remedies.again(call, bias=None), call)


def _plus_bias(product: Tensor, call: Call) -> Tensor:
    bias = call.named["bias"]
    return product if bias is None else product + bias.to(product.dtype)


def _has_strided_bfloat16_weight(call: Call) -> bool:
    weight = call.named["weight"]
    dtype = torch.get_autocast_dtype("mps") if quirks.is_autocasting() else weight.dtype
    return dtype is torch.bfloat16 and not weight.is_contiguous()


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
    return _plus_bias(call.named["input"].matmul(call.named["weight"].t()), call)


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
        torch=">=2.8,<2.14",
        macos_from=(15, 0),
    ),
    _prechecked(
        "linear_huge_strides",
        "linear aborts where the input's strides multiply past 2^31",
        f"{GITHUB}/issues/113586",
        when=_has_overflowing_strides,
        remedy=_with_standard_strides,
    ),
    _prechecked(
        "linear_bfloat16",
        "linear aborts for a transposed bfloat16 weight",
        f"{GITHUB}/issues/197796",
        when=_has_strided_bfloat16_weight,
        remedy=partial(remedies.on_contiguous, ("weight",)),
        torch="==2.13.*",
        macos_from=(27, 0),
    ),
    _prechecked(
        "linear_many_batches",
        "linear with a bias corrupts rows in a batch of over 65536",
        f"{GITHUB}/issues/189495",
        when=_has_many_batches,
        remedy=_adding_bias_apart,
        torch=">=2.12,<2.14",
        macos_from=(15, 0),
    ),
    Workaround(
        "linear_one_row",
        "linear drops its bias for inputs of one row",
        f"{GITHUB}/issues/188438",
        functions=_LINEAR,
        precheck=_has_one_row,
        remedy=_adding_bias_apart,
        torch="<2.14",
        macos_from=(26, 0),
        macos_below=(27, 0),
    ),
    *(
        _prechecked(
            row.name,
            row.fault,
            row.link,
            when=partial(_meets_long_sum, is_faulty),
            remedy=_in_parts,
            torch=row.torch,
        )
        for row, is_faulty in long_products.OF_MATRICES.items()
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
