"""What the CPU runs in place of an op that it lacks, or that is given another backend's notes.

What a forward kernel saves for backward differs: MPS keeps BatchNorm's variance, and the CPU its
inverse square root. So these backward ops work it out again from the input.
"""

from typing import Any

import torch
from torch import Tensor

from mpsshim.patching.proxies import Function
from mpsshim.pytorch import kernels
from mpsshim.pytorch.gradients import gradients
from mpsshim.pytorch.internals import OpOverload

aten = torch.ops.aten
_BACKWARD_OF = {
    "native_batch_norm": "native_batch_norm_backward",
    "_native_batch_norm_legit": "native_batch_norm_backward",
    "log_sigmoid_forward": "log_sigmoid_backward",
    "_scaled_dot_product_efficient_attention": "_scaled_dot_product_efficient_attention_backward",
}


def of(op: Function) -> Function:
    """A function of the op's arguments that is right on the CPU; mostly the op itself."""
    return _FORMS.get(op.name(), op) if isinstance(op, OpOverload) else op


def backward_ops_of(name: str) -> list[str]:
    """The overloads that read what this op saves, and so must follow it to the CPU."""
    return kernels.overloads(f"aten::{_BACKWARD_OF[name]}") if name in _BACKWARD_OF else []


def _linear_backward(
    x: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    rows = grad.reshape(x.shape[:-1].numel(), weight.shape[:-1].numel())
    found = [*gradients(aten.linear, [x, weight], grad), rows.sum(0)]
    return tuple(g if keep else None for g, keep in zip(found, wanted, strict=True))


def _max_pool_backward(grad: Tensor, x: Tensor, *geometry: Any) -> Tensor:
    return gradients(lambda t: aten.max_pool2d(t, *geometry), [x], grad)[0]


def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    running_mean, running_var, *saved, is_training, eps, wanted = rest
    if is_training:
        saved = aten.native_batch_norm(x, weight, None, None, None, True, 0.0, eps)[1:]
    statistics = (running_mean, running_var, *saved)
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, is_training, eps, wanted)


def _log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Any:
    return aten.log_sigmoid_backward(grad, x, aten.log_sigmoid_forward(x)[1])


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Any = None, *rest: Any, **named: Any) -> Any:
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
    return kernels.resolve("aten::_scaled_dot_product_attention_math")(
        q, k, v, mask, *rest, **named
    )


def _efficient_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, with_sums: bool, *rest: Any, scale: Any = None
) -> tuple[Tensor, ...]:
    """What MPS runs from torch 2.16. Its backward reads each query's log-sum of scores."""
    keys = k.repeat_interleave(q.size(-3) // k.size(-3), -3)
    scores = (q @ keys.mT).float() * (q.size(-1) ** -0.5 if scale is None else scale)
    if rest[1:] and rest[1]:  # `is_causal` follows the dropout
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    sums = (scores if bias is None else scores + bias).logsumexp(-1)
    output = _attention(q, k, v, bias, *rest, scale=scale, enable_gqa=True)[0]
    seed = q.new_zeros((), dtype=torch.int64)
    return output, sums if with_sums else sums[..., :0], seed, seed.clone()


def _efficient_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Any, *rest: Any, scale: Any = None
) -> tuple[Tensor | None, ...]:
    _, _, _, _, dropout, wanted, *is_causal = rest

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Any:
        return _attention(q, k, v, bias, dropout, *is_causal, scale=scale, enable_gqa=True)[0]

    found = [*gradients(attend, [t for t in (q, k, v, bias) if t is not None], grad), None]
    return tuple(g if keep else None for g, keep in zip(found, wanted, strict=False))


_FORMS: dict[str, Function] = {
    "aten::linear_backward": _linear_backward,
    "aten::max_pool2d_backward": _max_pool_backward,
    "aten::native_batch_norm_backward": _batch_norm_backward,
    "aten::log_sigmoid_backward": _log_sigmoid_backward,
    "aten::_scaled_dot_product_attention_math_for_mps": _attention,
    "aten::_scaled_dot_product_efficient_attention": _efficient_attention,
    "aten::_scaled_dot_product_efficient_attention_backward": _efficient_attention_backward,
}
for _name, _form in _FORMS.items():
    _form.__name__ = _name  # for the report
