"""Faults of the fused kernel that attention takes when no gradient is needed, and huge scores."""

import contextlib
import dataclasses
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mpsshim.base import versions
from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs import batches, inner_calls, long_products, remedies
from mpsshim.patches.kernel_bugs.remedies import GITHUB, HALVES
from mpsshim.pytorch import internals, kernels, quirks
from mpsshim.pytorch.private_calls import is_jit_tracing

MAX_SCORES = 2**30 - 1  # in float32, under the 2^32 bytes that some releases of macOS allow
_ATTENTION = "nn.functional.scaled_dot_product_attention"
_UNFUSED = "aten::_scaled_dot_product_attention_math"  # its mask must be additive
_QKV = ("query", "key", "value")
# With a margin: the reports say "short" and "about 1024".
_SHORT_QUERY, _MANY_KEYS = 16, 1000
_WIDE_HEAD = 64
_PREFILL_HEADS, _PREFILL_QUERIES = (32, 64, 72, 80, 96, 128, 256), 9


def _is_fused(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> bool:
    needs_gradient = query.requires_grad or key.requires_grad or value.requires_grad
    return query.is_mps and not (needs_gradient and torch.is_grad_enabled())


def _asks_more_of_fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *rest: Any,
    **named: Any,
) -> bool:
    if not query.is_mps or (query.requires_grad and torch.is_grad_enabled()):
        return False
    asks_more = dropout_p > 0 or is_causal or attn_mask is not None or internals.is_transforming()
    return asks_more and _is_fused(query, key, value)


def _hides_derivative(mask: Tensor | None) -> bool:
    """Whether one may be needed although none of query, key and value says so."""
    of_mask = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    return of_mask or internals.is_transforming()


def _has_strided_wide_heads(call: Call) -> bool:
    heads = (call.named[name] for name in _QKV)
    return any(t.size(-1) >= _WIDE_HEAD and not t.is_contiguous() for t in heads)


def _is_in_half(call: Call) -> bool:
    return call.named["query"].dtype in HALVES or quirks.is_autocasting()


def _is_long_in_half(call: Call) -> bool:
    query, key = call.named["query"], call.named["key"]
    return bool(_is_in_half(call) and query.size(-2) <= _SHORT_QUERY and key.size(-2) >= _MANY_KEYS)


def _is_causal_in_half(call: Call) -> bool:
    return call.named["is_causal"] and call.named["attn_mask"] is None and _is_in_half(call)


def _causal_mask(query: Tensor, key: Tensor) -> Tensor:
    rows, columns = (torch.arange(t.size(-2), device=query.device) for t in (query, key))
    return rows[:, None] >= columns


def _with_explicit_mask(call: Call) -> Any:
    mask = _causal_mask(call.named["query"], call.named["key"])
    return remedies.again(call, attn_mask=mask, is_causal=False)


def _unexpanded(mask: Tensor) -> Tensor:
    if is_jit_tracing():  # a later mask may not be expanded
        return mask
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def _with_zeros_in_masked_rows(call: Call) -> Any:
    """To look whether there is such a row would be a wait."""
    output, mask = remedies.again(call), _unexpanded(call.named["attn_mask"])
    if mask.dtype is not torch.bool:  # in autocast's float16, a mask of -1e9 is infinite
        mask = (mask.to(output.dtype) if quirks.is_autocasting() else mask) != -torch.inf
    return torch.where(mask.any(-1, keepdim=True), output, 0.0)


def _check_dtypes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    if not query.dtype is key.dtype is value.dtype:
        raise RuntimeError(
            "Expected query, key, and value to have the same dtype, but got query.dtype: "
            f"{query.dtype} key.dtype: {key.dtype} and value.dtype: {value.dtype} instead."
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise RuntimeError(
            "Expected attn_mask dtype to be bool or float or to match query dtype, but got "
            f"attn_mask.dtype: {mask.dtype} and query.dtype: {query.dtype} instead."
        )


def _unfused(call: Call) -> Any:
    """Take the path that a call with gradients takes, after the steps that torch takes before it."""
    named = dict(call.named)
    query, key, value, mask = (named.pop(name) for name in (*_QKV, "attn_mask"))
    precision: Any = contextlib.nullcontext()
    if quirks.is_autocasting() and versions.torch_is(">=2.6"):  # autocast lists attention
        query, key, value = (t.to(torch.get_autocast_dtype("mps")) for t in (query, key, value))
        precision = torch.autocast("mps", enabled=False)
    if not quirks.is_autocasting():
        _check_dtypes(query, key, value, mask)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(_unexpanded(mask), query.new_zeros(()), -torch.inf)
    with precision:
        return kernels.resolve(_UNFUSED)(query, key, value, mask, **named)[0]


def _is_huge_or_long(query: Tensor, key: Tensor, *rest: Any, **named: Any) -> bool:
    product = query.numel() * key.numel()
    if type(product) is not int or product <= MAX_SCORES // 16:
        return False
    return max(query.size(-2), key.size(-2)) >= long_products.LONG or _has_huge_scores(query, key)


def _makes_scores(call: Call) -> bool:
    """Whether they are held whole. From torch 2.13, a kernel for long queries needs no such array."""
    query, key, value, mask = (call.named[name] for name in (*_QKV, "attn_mask"))
    return not (
        versions.torch_is(">=2.13")
        and _is_fused(query, key, value)
        and not (call.named["dropout_p"] or _hides_derivative(mask))
        and query.size(-1) in _PREFILL_HEADS
        and value.size(-1) == query.size(-1)
        and query.size(-2) >= _PREFILL_QUERIES
        and (mask is None or mask.dtype in (torch.bool, query.dtype))
    )


def _has_long_product(call: Call) -> bool:
    is_long = max(call.named[name].size(-2) for name in _QKV) >= long_products.LONG
    return is_long and _makes_scores(call) and quirks.may_be_m1_or_m2()


def _with_products_covered(call: Call) -> Any:
    is_fused = _is_fused(*(call.named[name] for name in _QKV))
    with inner_calls.covered():
        return _unfused(call) if is_fused else remedies.again(call)


def _has_huge_scores(query: Tensor, key: Tensor) -> bool:
    if not batches.may_exceed(query, key, MAX_SCORES):
        return False
    sizes = (*batches.broadcast_batch(query, key), query.size(-2))
    return max(sizes) > 1 and batches.exceeds((*sizes, key.size(-2)), MAX_SCORES)


def _in_parts(call: Call) -> Tensor:
    """Halve the batch until the scores fit and, when there is no batch left, the queries."""

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
        if not _has_huge_scores(q, k):
            changes = {"attn_mask": mask, "is_causal": is_causal}
            output: Tensor = remedies.again(call, query=q, key=k, value=v, **changes)
            return output
        batch = batches.broadcast_batch(q, k)
        if max(batch, default=1) > 1:
            dim = batch.index(max(batch)) - len(batch) - 2
            keys, values = batches.halves(k, dim), batches.halves(v, dim)
        else:
            dim, keys, values = -2, (k, k), (v, v)
            if is_causal:
                mask, is_causal = _causal_mask(q, k), False
        masks = (None, None) if mask is None else batches.halves(mask, dim)
        parts = map(attend, batches.halves(q, dim), keys, values, masks, (is_causal, is_causal))
        return torch.cat(list(parts), dim)

    query, key, value = (call.named[name] for name in _QKV)
    if call.named.get("enable_gqa"):  # so that the heads can be split anywhere
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    return attend(query, key, value, call.named["attn_mask"], call.named["is_causal"])


_when_fused = partial(Workaround, functions=_ATTENTION, precheck=_is_fused)
ROWS = (
    _when_fused(
        "attention_strides",
        "attention without gradients is wrong for non-contiguous inputs",
        f"{GITHUB}/issues/181133",
        when=_has_strided_wide_heads,
        remedy=partial(remedies.on_contiguous, _QKV),
        torch=">=2.8,<2.13",
    ),
    _when_fused(
        "attention_value_size",
        "attention without gradients is wrong if values have another head size",
        f"{GITHUB}/issues/176767",
        when=lambda call: call.named["value"].size(-1) != call.named["query"].size(-1),
        remedy=_unfused,
        torch=">=2.5,<2.12",
    ),
    _when_fused(
        "attention_long_half",
        "attention without gradients is wrong in half precision for many keys",
        f"{GITHUB}/issues/174861",
        when=_is_long_in_half,
        remedy=_unfused,
        torch=">=2.8,<2.11",
    ),
    Workaround(
        "attention_dropout attention_ignores_dropout",
        "attention without gradients ignores or refuses dropout",
        f"{GITHUB}/issues/184126",
        functions=_ATTENTION,
        precheck=_asks_more_of_fused,
        when=lambda call: call.named["dropout_p"] > 0,
        remedy=_unfused,
        torch=">=2.12,<2.16",
    ),
    Workaround(
        "attention_derivatives",
        "attention has no derivative under vmap, in forward mode, or for its mask alone",
        f"{GITHUB}/issues/179294",
        functions=_ATTENTION,
        precheck=_asks_more_of_fused,
        when=lambda call: _hides_derivative(call.named["attn_mask"]),
        remedy=_unfused,
        torch=">=2.5,<2.16",
    ),
    Workaround(
        "attention_masked_rows",
        "attention without gradients gives NaN for a query whose keys are all masked",
        f"{GITHUB}/issues/167515",
        functions=_ATTENTION,
        precheck=_asks_more_of_fused,
        when=lambda call: call.named["attn_mask"] is not None,
        remedy=_with_zeros_in_masked_rows,
        torch=">=2.5",
    ),
    Workaround(
        "attention_causal_half",
        "causal attention without gradients sees later keys in half precision",
        f"{GITHUB}/issues/195910",
        functions=_ATTENTION,
        precheck=_asks_more_of_fused,
        when=_is_causal_in_half,
        remedy=_with_explicit_mask,
        torch=">=2.5,<2.13",
    ),
    dataclasses.replace(
        long_products.OF_BATCHES,
        functions=_ATTENTION,
        precheck=_is_huge_or_long,
        when=_has_long_product,
        remedy=_with_products_covered,
        records_itself=True,
    ),
    # Last, so that it is called first and the rows above see each part.
    Workaround(
        "huge_attention",
        "attention aborts if its scores exceed 2^32",
        f"{GITHUB}/issues/149261",
        functions=_ATTENTION,
        precheck=_is_huge_or_long,
        when=lambda call: (
            _has_huge_scores(call.named["query"], call.named["key"]) and _makes_scores(call)
        ),
        remedy=_in_parts,
    ),
)
