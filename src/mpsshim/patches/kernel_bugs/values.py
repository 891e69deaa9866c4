"""Kernels that compute something else than they should, whatever the layout."""

from typing import Any

import torch

from mpsshim.ops import lstm, pooling
from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs.remedies import GITHUB

_GRID = 65536


def _can_be_infinite(call: Call) -> bool:
    """Whether the input is a floating-point matrix. To look for an infinity would be a wait."""
    return bool(call.named["self"].dim() >= 2 and call.named["self"].is_floating_point())


def _select_triangle(call: Call) -> Any:
    x, diagonal = call.named["self"], call.named["diagonal"]
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    offsets = columns - rows[:, None]
    is_lower = call.name.startswith("aten::tril")
    kept = offsets <= diagonal if is_lower else offsets >= diagonal
    return call.deliver(torch.where(kept, x, x.new_zeros(())).contiguous())


def _is_long_and_ragged(call: Call) -> bool:
    length = call.named["self"].size(-1)
    return bool(length > _GRID and length % _GRID)


def _add_up_reflections(call: Call) -> Any:
    x, gradient, (left, _) = (call.named[name] for name in ("self", "grad_output", "padding"))
    last = x.size(-1) - 1
    places = torch.arange(-left, gradient.size(-1) - left, device=x.device)
    sources = last - (last - places.abs()).abs()
    return call.deliver(gradient.new_zeros(x.shape).index_add_(-1, sources, gradient))


ROWS = (
    Workaround(
        "adaptive_max_pool",
        "adaptive max pooling uses a fixed window",
        f"{GITHUB}/issues/190064",
        ops="adaptive_max_pool2d adaptive_max_pool2d_backward",
        when=lambda call: any(out > 0 and n % out for n, out in pooling.sides(call.named)),
        torch="<2.14",
    ),
    *(
        Workaround(
            "triangle_nan",
            f"{op} turns an infinity into NaN",
            f"{GITHUB}/issues/149813",
            ops=f"{op} {op}_",
            when=_can_be_infinite,
            remedy=_select_triangle,
            torch=releases,
        )
        for op, releases in (("tril", "<2.7"), ("triu", "<2.5"))
    ),
    Workaround(
        "negative_replicate_padding replicate_padding_past_the_end",
        "negative replicate padding raises or crashes",
        f"{GITHUB}/blob/v2.13.0/torch/testing/_internal/common_mps.py",
        ops=" ".join(f"replication_pad{n}d replication_pad{n}d_backward" for n in (1, 2, 3)),
        when=lambda call: any(side < 0 for side in call.named["padding"]),
        torch="<2.15",
    ),
    Workaround(
        "long_reflection",
        "the gradient of 1-D reflect padding is wrong past a length of 65536",
        f"{GITHUB}/issues/196949",
        ops="reflection_pad1d_backward",
        when=_is_long_and_ragged,
        remedy=_add_up_reflections,
        torch="<2.15",
    ),
    Workaround(
        "lstm_dropout",
        "an LSTM's backward ignores the dropout between its layers",
        f"{GITHUB}/issues/190056",
        ops="lstm.input",
        when=lstm.drops_out,
        remedy=lstm.as_packed,
        above_autograd=True,
        torch="<2.14",
    ),
    Workaround(
        "svd",
        "the SVD raises from 8192 elements, or gives a wrong U",
        f"{GITHUB}/issues/195937",
        ops="_linalg_svd linalg_lstsq",
        torch="==2.14.*",
    ),
)
