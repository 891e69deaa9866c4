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
}


def of(op: OpOverload) -> Function:
    """A function of the op's arguments that is right on the CPU; mostly the op itself."""
    return _FORMS.get(op.name(), op)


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


_FORMS: dict[str, Function] = {
    "aten::linear_backward": _linear_backward,
    "aten::max_pool2d_backward": _max_pool_backward,
    "aten::native_batch_norm_backward": _batch_norm_backward,
    "aten::log_sigmoid_backward": _log_sigmoid_backward,
    "aten::_scaled_dot_product_attention_math_for_mps": _attention,
}
for _name, _form in _FORMS.items():
    _form.__name__ = _name  # for the report
