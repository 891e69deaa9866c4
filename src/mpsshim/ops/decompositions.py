"""Missing ops that can be computed on the device, exactly, from ops that MPS has.

Each function takes the op's arguments without its `out=` ones, and writes none of them but `noise`.
Only formulas as accurate as the kernel belong here: `erfc` is not `1 - erf`. Nor does a loop over
the data, as in `ctc_loss` or `geqrf`, whose launches would cost more than the CPU fallback.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from mpsshim.ops import decompositions_math as maths
from mpsshim.ops import decompositions_nn as layers
from mpsshim.ops import decompositions_reductions as reductions
from mpsshim.ops import pooling
from mpsshim.pytorch import internals, kernels
from mpsshim.pytorch.gradients import gradients
from mpsshim.pytorch.internals import OpOverload, schema_of

aten = torch.ops.aten
Decomposition = Callable[..., Any]

# torch's own decompositions of these are exact.
_FROM_TORCH = {
    *("_addmm_activation", "col2im", "glu_backward", "grid_sampler_2d", "hardshrink", "heaviside"),
    *("im2col", "index_copy", "isin", "isneginf", "isposinf", "max_unpool2d", "max_unpool3d"),
    *("mvlgamma", "native_dropout_backward"),
    *("sinc", "special_entr", "special_xlog1py", "unfold_backward", "upsample_bicubic2d"),
    *("upsample_nearest3d", "_upsample_nearest_exact3d", "upsample_trilinear3d"),
}


@cache
def find(op: OpOverload) -> Decomposition | None:
    """The decomposition for any overload of an op, its in-place and `out=` forms included."""
    namespace, _, name = schema_of(op).name.partition("::")
    if namespace != "aten":
        return None
    if name in _OURS or name.removesuffix("_") in _OURS:
        return _OURS.get(name) or _OURS[name.removesuffix("_")]
    if name not in _FROM_TORCH:
        return None
    table: dict[OpOverload | None, Decomposition] = internals.decompositions
    siblings = map(kernels.resolve, kernels.overloads(schema_of(op).name))
    plain = (o for o in siblings if not schema_of(o).is_mutable and _inputs(o) == _inputs(op))
    return table.get(next(plain, None))


def _inputs(op: OpOverload) -> list[str]:
    return [f"{a.type} {a.name}" for a in schema_of(op).arguments if not a.is_out]


def _backward_of(name: str, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """Decompose a backward op that takes the gradient and then the forward op's own arguments."""
    forward: Any = find(getattr(aten, name).default)
    return gradients(lambda t: forward(t, *rest), [x], grad)[0]


def _upsample_backward(name: str, grad: Tensor, size: Any, input_size: Any, *rest: Any) -> Tensor:
    return _backward_of(name, grad, grad.new_zeros(input_size), size, *rest)


def _take(x: Tensor, index: Tensor) -> Tensor:
    return x.reshape(-1)[_flat_index(x, index)].reshape(index.shape)


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if index.numel() != source.numel():
        raise ValueError
    return (
        x.reshape(-1)
        .index_put([_flat_index(x, index)], source.reshape(-1), accumulate)
        .view(x.shape)
    )


def _flat_index(x: Tensor, index: Tensor) -> Tensor:
    if index.dtype is not torch.int64:
        raise TypeError
    return index.reshape(-1)


def _pdist(x: Tensor, p: float = 2.0) -> Tensor:
    n = len(x)
    if p == math.inf:  # the kernel shares out a tie's gradient differently
        raise ValueError
    if n * n * x.size(1) > 2**27:  # every difference is held at once
        raise ValueError
    rows, columns = _triangle(torch.triu, n, n, 1, device=x.device)
    distances: Tensor = torch.linalg.vector_norm(x[rows] - x[columns], p, dim=1)
    return distances


def _triangle(
    keep: Callable[[Tensor, int], Tensor], rows: int, columns: int, offset: int = 0, **options: Any
) -> Tensor:
    mask: Tensor = keep(
        torch.ones(rows, columns, dtype=torch.bool, device=options["device"]), offset
    )
    return mask.nonzero().t().contiguous().to(options.get("dtype") or torch.int64)


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if not (0 <= p <= 1 and (x.is_floating_point() or x.is_complex())):
        raise ValueError
    mask = torch.rand(x.shape, dtype=torch.float32, device=x.device) >= p
    return x * mask * (1 / (1 - p) if p < 1 else 0.0), mask


def _uniform(x: Tensor, valid: bool, generator: Any) -> Tensor:
    """Draws from the open interval (0, 1)."""
    if not valid:
        raise ValueError
    draws = torch.rand(x.shape, dtype=torch.float32, device=x.device, generator=generator)
    return draws.clamp_(min=2.0**-24)


def _cauchy(x: Tensor, median: float = 0, sigma: float = 1, *, generator: Any = None) -> Tensor:
    u = _uniform(x, sigma > 0 and x.is_floating_point(), generator)
    return median + sigma * torch.tan(math.pi * (u - 0.5))


def _geometric(x: Tensor, p: float, *, generator: Any = None) -> Tensor:
    return (_uniform(x, 0 < p < 1, generator).log() / math.log1p(-p)).ceil()


def _log_normal(x: Tensor, mean: float = 1, std: float = 2, *, generator: Any = None) -> Tensor:
    if std <= 0:
        raise ValueError
    return x.new_empty(x.shape).normal_(mean, std, generator=generator).exp_()


def _angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return torch.atan2(x.imag, x.real)
    return torch.where(x.isnan(), x, (x < 0).to(torch.result_type(x, 1.0)) * math.pi)


def _round(x: Tensor, *, decimals: int) -> Tensor:
    if not x.is_floating_point():
        raise TypeError
    wide, scale = x.float(), 10.0 ** abs(decimals)  # the product would overflow half precision
    rounded = (wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale
    return rounded.to(x.dtype)


def _assert(x: Tensor, message: str = "") -> None:
    if not x:
        raise ValueError


# A decomposition may raise anything to decline: the CPU kernel then runs, and gives torch's error.
_OURS: dict[str, Decomposition] = {
    "_adaptive_avg_pool3d": pooling.adaptive_average,
    "_adaptive_avg_pool3d_backward": partial(pooling.adaptive_average_backward, dims=3),
    "_add_relu": lambda x, y, alpha=1: torch.add(x, y, alpha=alpha).relu(),
    "_aminmax": lambda x, dim=None, keepdim=False: torch.aminmax(x, dim=dim, keepdim=keepdim),
    "_assert_async": _assert,
    "_cholesky_solve_helper": maths.cholesky_solve,
    "_pdist_backward": lambda grad, x, p, _: gradients(lambda t: _pdist(t, p), [x], grad)[0],
    "_pdist_forward": _pdist,
    "_segment_reduce_backward": reductions.segment_reduce_backward,
    "_upsample_bicubic2d_aa_backward": layers.antialiased_backward("_upsample_bicubic2d_aa"),
    "_upsample_bilinear2d_aa_backward": layers.antialiased_backward("_upsample_bilinear2d_aa"),
    "_upsample_nearest_exact3d_backward": partial(_upsample_backward, "_upsample_nearest_exact3d"),
    "adaptive_avg_pool3d": pooling.adaptive_average,
    "adaptive_avg_pool3d_backward": partial(pooling.adaptive_average_backward, dims=3),
    "adaptive_max_pool3d": pooling.adaptive_max_3d,
    "adaptive_max_pool3d_backward": lambda grad, x, indices: pooling.unpool(grad, x, indices, 3),
    "angle": _angle,
    "cauchy_": _cauchy,
    "channel_shuffle": lambda x, groups: (
        x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2).clone()
    ),
    "fractional_max_pool2d": partial(pooling.fractional_max, dims=2),
    "fractional_max_pool2d_backward": lambda grad, x, *rest: pooling.unpool(grad, x, rest[-1], 2),
    "fractional_max_pool3d": partial(pooling.fractional_max, dims=3),
    "fractional_max_pool3d_backward": lambda grad, x, *rest: pooling.unpool(grad, x, rest[-1], 3),
    "frexp": maths.frexp,
    "geometric_": _geometric,
    "hardshrink_backward": lambda grad, x, limit: grad.masked_fill(x.abs() <= limit, 0),
    "linalg_matrix_exp": maths.matrix_exp,
    "log_normal_": _log_normal,
    "logit_": torch.logit,
    "logspace": maths.logspace,
    "max": torch.max,
    "min": torch.min,
    "mode": reductions.mode,
    "multi_margin_loss": layers.multi_margin_loss,
    "multi_margin_loss_backward": partial(_backward_of, "multi_margin_loss"),
    "multilabel_margin_loss_backward": layers.multilabel_margin_loss_backward,
    "multilabel_margin_loss_forward": layers.multilabel_margin_loss,
    "narrow_copy": lambda x, dim, start, length: x.narrow(dim, start, length).clone(),
    "native_dropout": _dropout,
    "ormqr": maths.ormqr,
    "put_": _put,
    "round": _round,
    "rrelu_with_noise": layers.rrelu,
    "rsub": lambda x, y, *, alpha=1: torch.sub(y, x, alpha=alpha),
    "segment_reduce": reductions.segment_reduce,
    "special_laguerre_polynomial_l": partial(maths.polynomial, maths.next_laguerre),
    "special_legendre_polynomial_p": partial(maths.polynomial, maths.next_legendre),
    "special_log_ndtr": maths.log_ndtr,
    "std": aten.std.correction,
    "take": _take,
    "tril_indices": partial(_triangle, torch.tril),
    "triu_indices": partial(_triangle, torch.triu),
    "upsample_bicubic2d_backward": partial(_upsample_backward, "upsample_bicubic2d"),
    "upsample_nearest3d_backward": partial(_upsample_backward, "upsample_nearest3d"),
    "upsample_trilinear3d_backward": partial(_upsample_backward, "upsample_trilinear3d"),
    "var": aten.var.correction,
    "vdot": lambda x, y: torch.dot(x.conj(), y),
}
