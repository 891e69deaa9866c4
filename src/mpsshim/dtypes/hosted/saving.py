"""Pickle a hosted tensor as a plain CPU tensor, and host it again when it is loaded.

The file needs neither mpsshim nor a Mac. One attribute on the tensor says where it was.
"""

import contextvars
from typing import Any

import torch
from torch import Tensor, nn

from mpsshim.dtypes.hosted import shared_values
from mpsshim.dtypes.hosted.tensor import Hosted, plain_leaf
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import subclasses

MARK = "_saved_from_device"

map_location: contextvars.ContextVar[Any] = contextvars.ContextVar("map_location", default=None)


def reduce(t: Hosted, protocol: Any) -> Any:
    if t.plain_class.__reduce_ex__ is nn.Parameter.__reduce_ex__:
        return nn.Parameter.__reduce_ex__(t, protocol)
    shared_values.refresh(t)
    leaf = plain_leaf(t)
    setattr(leaf, MARK, "mps:0")
    return leaf.__reduce_ex__(protocol)


def was_hosted(t: object) -> bool:
    """Whether a tensor that has just been rebuilt was hosted, and is to be on MPS again.

    This takes the mark off it.
    """
    if not isinstance(t, Tensor) or (location := vars(t).pop(MARK, None)) is None:
        return False
    restore: Function = subclasses.restorer_for(map_location.get())
    return bool(t.is_cpu and restore(torch.UntypedStorage(0), location).device.type == "mps")
