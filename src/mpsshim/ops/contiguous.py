"""Give a kernel operands in the one layout that every kernel handles."""

from typing import Any

import torch
from torch import Tensor

from mpsshim.patching.proxies import Function
from mpsshim.pytorch import mapping, operands
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import Args, Kwargs


def is_plain(t: Tensor) -> bool:
    """Whether it is contiguous and starts where its storage does. MPS gathers any other tensor."""
    return t.is_contiguous() and not t.storage_offset()


def are_plain(args: Args, kwargs: Kwargs) -> bool:
    return all(map(is_plain, operands.tensors((args, kwargs))))


def fresh(t: Tensor) -> Tensor:
    """A plain tensor with these values. `contiguous()` would keep a storage offset."""
    if t.layout is not torch.strided or t.is_nested or is_plain(t):
        return t
    return t.clone(memory_format=torch.contiguous_format)


def keeping_layout(op: OpOverload, args: Args, kwargs: Kwargs, via: Function | None = None) -> Any:
    """Call on plain tensors, and lay a pointwise result out as its input is, so that views work."""
    result = mapping.call_on_copies(op, args, kwargs, fresh, via=via)
    is_pointwise = torch.Tag.pointwise in op.tags or operands.name_of(op) == "aten::_to_copy"
    keeps_layout = is_pointwise and kwargs.get("memory_format") in (None, torch.preserve_format)
    if not (keeps_layout and isinstance(result, Tensor)) or operands.targets(op, args, kwargs):
        return result
    like = next((t for t in operands.tensors(args) if t.shape == result.shape), result)
    if like.is_contiguous():
        return result
    laid_out = torch.empty_like(like, dtype=result.dtype, device=result.device)
    return result if laid_out.is_contiguous() else laid_out.copy_(result)
