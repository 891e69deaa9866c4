"""Kernels that abort, or overwrite data, beyond four dimensions."""

import math
from functools import partial
from typing import Any

from torch import Tensor

from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs import remedies
from mpsshim.patches.kernel_bugs.remedies import GITHUB
from mpsshim.pytorch import operands

_MAX_RANK = 4
_MAX_ELEMENTS_AFTER_PADDING = 65535


def _is_far_axis(call: Call) -> bool:
    rank, dim = call.named["self"].dim(), call.named.get("dim")
    return isinstance(dim, int) and -rank <= dim < rank and dim % rank < rank - _MAX_RANK


def _along_last_axis(call: Call) -> Any:
    dim, drops_dim = call.named["dim"], call.named.get("keepdim") is False

    def moved_back(t: Tensor) -> Tensor:
        return (t if drops_dim else t.movedim(-1, dim)).contiguous()

    changes = {"self": call.named["self"].movedim(dim, -1).contiguous(), "dim": -1}
    if "out" in call.named and call.named.get("dtype") is None:  # a scan adds in its output's dtype
        changes["dtype"] = call.named["out"].dtype
    results = remedies.functionally(call, **changes)
    return call.deliver(operands.map_tensors(moved_back, results))


def _reduce_as_matrix(call: Call) -> Any:
    x, dim = call.named["self"], call.named.get("dim")
    dims = list(range(x.dim())) if dim is None else [dim] if isinstance(dim, int) else dim
    moved = x.movedim(dims, list(range(-len(dims), 0)))
    kept, reduced = moved.shape[: x.dim() - len(dims)], moved.shape[x.dim() - len(dims) :]
    matrix = moved.reshape(math.prod(kept), math.prod(reduced))
    result = matrix.any(1) if call.name == "aten::any" else matrix.all(1)
    if call.named.get("keepdim"):
        kept = [1 if d in dims or d - x.dim() in dims else n for d, n in enumerate(x.shape)]
    return call.deliver(result.view(kept))


def _padding(call: Call) -> tuple[str, list[int]]:
    name = "pad" if "pad" in call.named else "padding"
    return name, list(call.named[name])


def _pads_a_video(call: Call) -> bool:
    """Whether many elements follow a padded axis, before or after the later axes are padded."""
    x, (_, pad) = call.named["self"], _padding(call)
    if x.dim() <= _MAX_RANK or len(pad) % 2 or len(pad) > 2 * x.dim() or not x.numel():
        return False
    after = 1
    for size, left, right in zip(reversed(x.shape), pad[::2], pad[1::2], strict=False):
        if (left or right) and after > _MAX_ELEMENTS_AFTER_PADDING:
            return True
        after *= size + max(left, 0) + max(right, 0)
    return False


def _pad_at_rank_4(call: Call) -> Any:
    """Fold the leading axes into one. Only constant padding reaches them, an axis at a time."""
    x, (name, pad) = call.named["self"], _padding(call)
    folded = {k: call.named[k].flatten(0, -4) for k in ("self", "grad_output") if k in call.named}
    result = remedies.functionally(call, **folded, **{name: pad[:6]}).unflatten(0, x.shape[:-3])
    for index in range(6, len(pad), 2):
        axis, sides = x.dim() - 1 - index // 2, pad[index : index + 2]
        if any(sides):
            before, after = result.shape[:axis], result.shape[axis + 1 :]
            flat = result.reshape(math.prod(before), result.size(axis), math.prod(after))
            result = remedies.functionally(call, self=flat, pad=[0, 0, *sides])
            result = result.view(*before, result.size(1), *after)
    return call.deliver(remedies.formatted_like(x)(result))


_far_axis = partial(Workaround, when=_is_far_axis, remedy=_along_last_axis)
ROWS = (
    _far_axis(
        "scan_axis sort_axis topk_axis",
        "scans and sorts abort on an axis before the last four",
        f"{GITHUB}/issues/184844",
        ops="cumsum cumsum_ cumprod cumprod_ sort topk",
        torch="<2.13",
    ),
    _far_axis(
        "median_axis",
        "median aborts on an axis before the last four",
        f"{GITHUB}/issues/187016",
        ops="median nanmedian",
        torch="<2.14",
    ),
    Workaround(
        "any_all_rank",
        "any and all abort above rank 4",
        f"{GITHUB}/issues/136134",
        ops="any all",
        when=lambda call: call.named["self"].dim() > _MAX_RANK,
        remedy=_reduce_as_matrix,
        torch="<2.5",
    ),
    Workaround(
        "video_padding",
        "padding above rank 4 overwrites data",
        f"{GITHUB}/issues/194922",
        ops="constant_pad_nd reflection_pad3d reflection_pad3d_backward "
        "replication_pad3d replication_pad3d_backward",
        when=_pads_a_video,
        remedy=_pad_at_rank_4,
        torch="<2.15",
    ),
)
