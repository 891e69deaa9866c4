"""Give a kernel operands in the one layout that every kernel handles."""

from typing import Any

import torch
from torch import Tensor

from mpsshim.patching.proxies import Function
from mpsshim.pytorch import mapping
from mpsshim.pytorch.operands import Args, Kwargs


def is_plain(t: Tensor) -> bool:
    """Whether it is contiguous and starts where its storage does. MPS gathers any other tensor."""
    return t.is_contiguous() and not t.storage_offset()


def fresh(t: Tensor) -> Tensor:
    """A plain tensor with these values. `contiguous()` would keep a storage offset."""
    if t.layout is not torch.strided or t.is_nested or is_plain(t):
        return t
    return t.clone(memory_format=torch.contiguous_format)


def on_fresh_operands(
    function: Function, args: Args, kwargs: Kwargs, via: Function | None = None
) -> Any:
    """Make the call, through `via` if given, on plain tensors, and copy back those that it wrote."""
    return mapping.call_on_copies(function, args, kwargs, fresh, via=via)
