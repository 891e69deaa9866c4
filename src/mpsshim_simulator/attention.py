"""Attention for MPS, whose composite uses a DispatchStub that has no slot for it on Linux.

Where no gradient is needed a Mac takes a fused kernel, and that is where its faults are.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .faults import Fault
from .versions import torch_version

_FUSED_HEAD_SIZES = (64, 96, 128)
_PREFILL_HEAD_SIZES = (32, 64, 72, 80, 96, 128, 256) if torch_version() >= (2, 13) else ()
_SHORT_QUERY, _MANY_KEYS = 8, 1024
_GIVE_ZEROS = {"attention_value_size", "attention_long_half"}
_FUSED = "_scaled_dot_product_attention_math_for_mps"
_HAS_FUSED_OP = hasattr(torch.ops.aten, _FUSED)
_library = torch.library.Library("aten", "IMPL")


def install(
    active: Callable[[str], Fault | None],
    as_one_kernel: Callable[[bool], AbstractContextManager[None]],
) -> None:
    """Register the op. `active` gives the row of a named fault, if that is on."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        faults: list[str] = []
        has_no_derivative = makes_no_scores = False
        if not (torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))):
            if dropout_p and active("attention_ignores_dropout"):
                dropout_p = 0.0
            if dropout_p and (row := active("attention_dropout")):
                raise NotImplementedError(row.message)
            if not dropout_p:
                has_no_derivative = bool(active("attention_derivatives"))
                makes_no_scores = _takes_prefill_kernel(q, v)
                faults = list(filter(active, _faults_met(q, k, v, mask, is_causal)))
        if "attention_strides" in faults:
            q, k, v = map(_read_ignoring_strides, (q, k, v))
        if "attention_causal_half" in faults:  # the queries are masked in groups of four
            rows, columns = (torch.arange(t.size(-2), device=q.device) for t in (q, k))
            mask, is_causal = (rows[:, None] | 3) >= columns, False
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
        math = torch.ops.aten._scaled_dot_product_attention_math
        if has_no_derivative and _may_be_differentiated(mask) and _HAS_FUSED_OP:
            if kwargs.pop("enable_gqa", False):
                k, v = (t.repeat_interleave(q.size(-3) // t.size(-3), -3) for t in (k, v))
            math = getattr(torch.ops.aten, _FUSED)  # torch itself then refuses the derivative
        with as_one_kernel(True) if makes_no_scores else nullcontext():
            output: Tensor = math(q, k, v, mask, dropout_p, is_causal, **kwargs)[0]
        if mask is not None and "attention_masked_rows" in faults:
            output = output.masked_fill((mask == -torch.inf).all(-1, keepdim=True), torch.nan)
        return torch.zeros_like(output) if _GIVE_ZEROS.intersection(faults) else output

    def under_transform(q: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """The tensors of `torch.func` reach the composite's own code by keys of no device."""
        if q.is_mps:
            return attention(q, *args, **kwargs)
        op = torch.ops.aten.scaled_dot_product_attention.default
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, q, *args, **kwargs)

    for key in ("MPS", "AutogradMPS"):
        _library.impl("scaled_dot_product_attention", attention, key)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for key in ("FuncTorchBatched", "FuncTorchVmapMode", "AutogradOther"):
            _library.impl("scaled_dot_product_attention", under_transform, key)
    if _HAS_FUSED_OP:
        _library.impl(_FUSED, torch.ops.aten._scaled_dot_product_attention_math, "MPS")


def _may_be_differentiated(mask: Tensor | None) -> bool:
    is_transforming = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return is_transforming or (mask is not None and mask.requires_grad)


def _takes_prefill_kernel(q: Tensor, v: Tensor) -> bool:
    """Whether a Mac computes the output block by block, and never holds the scores."""
    has_head_size = q.size(-1) == v.size(-1) and q.size(-1) in _PREFILL_HEAD_SIZES
    return has_head_size and q.size(-2) > _SHORT_QUERY


def _faults_met(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> list[str]:
    """The faults of the fused kernel whose conditions these operands meet."""
    is_short = q.size(-2) <= _SHORT_QUERY
    met = {
        "attention_strides": is_short and q.size(-1) in _FUSED_HEAD_SIZES,
        "attention_value_size": v.size(-1) != q.size(-1),
        "attention_long_half": is_short and q.element_size() == 2 and k.size(-2) >= _MANY_KEYS,
        "attention_causal_half": is_causal
        and mask is None
        and q.element_size() == 2
        and not is_short,
        "attention_masked_rows": mask is not None and k.size(-2) > 0,
    }
    return [name for name, holds in met.items() if holds]


def _read_ignoring_strides(t: Tensor) -> Tensor:
    """What a kernel that ignores strides sees: the values in storage order."""
    order = sorted(range(t.dim()), key=t.stride, reverse=True)
    return t.permute(order).reshape(t.shape)
