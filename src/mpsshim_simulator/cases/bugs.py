"""A call that triggers each fault of `faults/bugs.py`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .inputs import Case, values, with_gradients


def _attend(*operands: Tensor, dropout_p: float = 0.0) -> Tensor:
    q, k, v = operands
    return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout_p)


def _random_fills(device: str) -> list[Tensor]:
    fills = ("normal_", "uniform_", "exponential_", "random_")
    views = (Tensor.t, lambda t: t[1:])
    return [
        getattr(view(torch.zeros(30, 40, device=device)), fill)().any()
        for fill in fills
        for view in views
    ]


def _attention(device: str) -> Tensor:
    x = values(device, 84, 3, 3, 64).transpose(1, 2)
    return F.scaled_dot_product_attention(x, x, x)


def _non_blocking(device: str) -> Tensor:
    return torch.stack(
        [torch.full((64,), float(i)).to(device, non_blocking=True) for i in range(6)]
    )


def _dropout_acts_or_is_refused(device: str) -> Tensor:
    x = values(device, 2, 2, 16, 8)
    try:
        return (_attend(x, x, x, dropout_p=0.5) - _attend(x, x, x)).abs().max() > 0.01
    except NotImplementedError:  # another fault, which has its own case
        return torch.tensor(True)


def _attention_long_half(device: str) -> Tensor:
    keys = values(device, 1, 2, 1100, 64, dtype=torch.float16)
    return _attend(values(device, 1, 2, 1, 64, dtype=torch.float16) / 8, keys, keys)


def _batch_norm(device: str) -> list[Tensor]:
    def normalize(x: Tensor, weight: Tensor) -> Tensor:
        y = F.batch_norm(x.permute(0, 3, 1, 2), None, None, weight, training=True)
        return y * values(device, *y.shape)

    return with_gradients(normalize, values(device, 4, 5, 5, 3), values(device, 3))


def _convolution_gradient(device: str) -> tuple[Tensor, ...]:
    x, weight = values(device, 2, 4, 6).requires_grad_(), values(device, 4, 4, 3).requires_grad_()
    gradient = values(device, 2, 6, 4).transpose(1, 2)
    return torch.autograd.grad(F.conv1d(x, weight, padding=1), (x, weight), gradient)


def _linear_one_output(device: str) -> tuple[Tensor, ...]:
    x = values(device, 3840, 33).requires_grad_()  # a Mac gets the first 16 kB right
    return torch.autograd.grad(F.linear(x, values(device, 1, 33)).sum(), x)


def _layer_norm(device: str) -> list[Tensor]:
    def normalize(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, (8,), weight, bias)

    x = values(device, 3, 8, dtype=torch.float16)
    return with_gradients(normalize, x, values(device, 8) / 2, values(device, 8) / 4)


def _solve(device: str) -> Tensor:
    a = values(device, 3, 4, 4) + 9 * torch.eye(4, device=device)
    solution: Tensor = torch.linalg.solve(a, values(device, 4, 2))
    return solution


def _download_to_offset(device: str) -> list[Tensor]:
    source, target = values(device, 8), torch.zeros(12, dtype=torch.float16)
    target[4:].copy_(source)
    return [source, target]


def _download_strides(device: str) -> Tensor:
    target = torch.zeros(20)
    target[::2].copy_(values(device, 20)[::2])
    return target


def _long_product(device: str) -> list[Tensor]:
    """32767 terms are too many in every release."""
    tall = values(device, 32767, 16) / 256
    return [tall.t() @ tall, *with_gradients(F.linear, values(device, 16, 16), tall)]


def _zero_beta(dtype: torch.dtype) -> Case:
    def case(device: str) -> Tensor:
        a = values(device, 1, 2, 2, dtype=dtype)
        return torch.baddbmm(torch.full((1, 2, 2), torch.nan, dtype=dtype).to(device), a, a, beta=0)

    return case


def _attention_masked_rows(device: str) -> Tensor:
    x, is_real = (
        values(device, 1, 1, 4, 64),
        torch.tensor([True, True, False, False], device=device),
    )
    return F.scaled_dot_product_attention(x, x, x, is_real[:, None] & is_real)


def _attention_causal_half(device: str) -> Tensor:
    x = values(device, 1, 4, 64, 64, dtype=torch.float16) - 1.5
    return F.scaled_dot_product_attention(x / 8, x, x, is_causal=True)


def _exponential_is_positive(device: str) -> Tensor:
    generator = torch.Generator(device).manual_seed(0)
    return torch.empty(2**22, device=device).exponential_(generator=generator).min() > 0


def _lstm_with_all_dropped(device: str) -> list[Tensor]:
    def run(x: Tensor, *weights: Tensor) -> Tensor:
        hidden = (x.new_ones(2, 2, 3), x.new_ones(2, 2, 3))
        return torch.lstm(x, hidden, weights, False, 2, 1.0, True, False, False)[0]

    return with_gradients(
        run, values(device, 4, 2, 3), *(values(device, 12, 3) - 1.5 for _ in range(4))
    )


# Keyed by the name of the fault that each case triggers.
BUG_CASES: dict[str, Case] = {
    "gamma_strides": lambda d: with_gradients(lambda x: x.expand(3, 4).lgamma(), values(d, 3, 1)),
    "sort_strides": lambda d: list(values(d, 3, 4).t().sort(0)),
    "activation_strides": lambda d: with_gradients(lambda x: F.softplus(x.t()), values(d, 2, 3)),
    "silu_strides": lambda d: with_gradients(lambda x: F.silu(x.t()), values(d, 2, 3)),
    "random_fill_strides": _random_fills,
    "bitwise_strides": lambda d: values(d, 3, 4, dtype=torch.int32).t().bitwise_and_(1),
    "adaptive_max_pool": lambda d: with_gradients(
        lambda x: F.adaptive_max_pool2d(x, 3), values(d, 1, 1, 5, 5)
    ),
    "non_blocking": _non_blocking,
    "attention_strides": _attention,
    "attention_dropout": lambda d: _attend(*[values(d, 2, 2, 16, 8)] * 3, dropout_p=0.5).isfinite(),
    "attention_ignores_dropout": _dropout_acts_or_is_refused,
    "attention_derivatives": lambda d: with_gradients(
        torch.vmap(lambda x: _attend(x, x, x)), values(d, 2, 2, 4, 8)
    ),
    "attention_value_size": lambda d: _attend(
        values(d, 1, 2, 4, 64), values(d, 1, 2, 6, 64), values(d, 1, 2, 6, 32)
    ),
    "attention_long_half": _attention_long_half,
    "batch_norm_strides": _batch_norm,
    "convolution_gradient_strides": _convolution_gradient,
    "convolution_weight_strides": lambda d: F.conv2d(
        values(d, 2, 4, 6, 6), values(d, 4, 4, 3, 3).transpose(2, 3)
    ),
    "argmax_strides": lambda d: [values(d, 3, 4).t().argmax(), values(d, 3, 4).t().argmin()],
    "linear_one_output": _linear_one_output,
    "linear_strides": lambda d: F.linear(values(d, 2, 3, 8), values(d, 8, 4).t()),
    "layer_norm_dtypes": _layer_norm,
    "solve_broadcast": _solve,
    "video_padding": lambda d: F.pad(values(d, 1, 2, 2, 256, 256), (0, 0, 0, 0, 2, 0)),
    "negative_replicate_padding": lambda d: with_gradients(
        lambda x: F.pad(x, (-1, 2, 1, -2), mode="replicate"), values(d, 1, 2, 4, 4)
    ),
    "triangle_nan": lambda d: torch.full((3, 3), -torch.inf, device=d).tril(),
    "long_product": _long_product,
    "long_batched_product": lambda d: (values(d, 1, 16, 40000) / 64).bmm(values(d, 1, 40000, 16)),
    "baddbmm_zero_beta": _zero_beta(torch.float32),
    "complex_zero_beta": _zero_beta(torch.complex64),
    "linear_many_batches": lambda d: F.linear(
        values(d, 65537, 2, 2), values(d, 3, 2), values(d, 3)
    ),
    "linear_one_row": lambda d: F.linear(values(d, 80, 1, 2), values(d, 192, 2), values(d, 192)),
    "layer_norm_variance": lambda d: F.layer_norm((values(d, 2, 8) - 1.5) / 2000, (8,), eps=1e-12),
    "large_filter": lambda d: F.conv2d(values(d, 2, 1, 2, 300), values(d, 2, 1, 1, 256)),
    "conv3d": lambda d: F.conv3d(values(d, 1, 16, 4, 8, 8), values(d, 16, 16, 3, 3, 3), padding=1),
    "convolution_batch": lambda d: with_gradients(
        F.conv1d, values(d, 65536, 1, 1) / 64, values(d, 1, 1, 1)
    ),
    "long_reflection": lambda d: with_gradients(
        lambda x: F.pad(x, (3, 2), mode="reflect"), values(d, 1, 70000)
    ),
    "long_variance": lambda d: [values(d, 2**17).var(), *torch.std_mean(values(d, 2, 2**16), 1)],
    "svd": lambda d: torch.linalg.svd(values(d, 512, 4, 4)).S,
    "exponential_zero": _exponential_is_positive,
    "uniform_bound": lambda d: torch.rand(2**16, dtype=torch.float16, device=d).max() < 1,
    "lstm_dropout": _lstm_with_all_dropped,
    "attention_causal_half": _attention_causal_half,
    "attention_masked_rows": _attention_masked_rows,
    "download_to_offset": _download_to_offset,
    "download_strides": _download_strides,
}
