"""Kernels that compute something else than they should, whatever the layout."""

from typing import Any

import torch

from mpsshim.ops import pooling
from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs.remedies import GITHUB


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


ROWS = (
    Workaround(
        "adaptive_max_pool",
        "adaptive max pooling uses a fixed window",
        f"{GITHUB}/issues/190064",
        ops="adaptive_max_pool2d adaptive_max_pool2d_backward",
        when=lambda call: any(out > 0 and n % out for n, out in pooling.sides(call.named)),
        torch="<2.14",
    ),
    Workaround(
        "triangle_nan",
        "tril and triu turn an infinity into NaN",
        f"{GITHUB}/issues/149813",
        ops="tril tril_ triu triu_",
        when=_can_be_infinite,
        remedy=_select_triangle,
        torch="<2.8",
    ),
    Workaround(
        "negative_replicate_padding replicate_padding_past_the_end",
        "negative replicate padding raises or crashes",
        f"{GITHUB}/blob/v2.13.0/torch/testing/_internal/common_mps.py",
        ops=" ".join(f"replication_pad{n}d replication_pad{n}d_backward" for n in (1, 2, 3)),
        when=lambda call: any(side < 0 for side in call.named["padding"]),
    ),
)
