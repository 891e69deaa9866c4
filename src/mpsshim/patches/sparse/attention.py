"""Run `nn.MultiheadAttention` of a hosted nested tensor on the CPU.

The layer takes nested tensors only on its fast path, which wants plain tensors and its own weights
on their device. That path is for inference, so the weights can be copies.
"""

import copy
from typing import Any

from torch import nn

from mpsshim.dtypes.hosted import hosting, layouts, transfers
from mpsshim.dtypes.hosted.tensor import is_hosted
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch.subclasses import without_subclasses


def install(edits: Edits) -> None:
    edits.wrap(nn.MultiheadAttention, "forward", _forward)


def _forward(forward: Function, /, self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    query: Any = args[0] if args else kwargs.get("query")
    if not is_hosted(query) or layouts.mps_can_hold(query):
        return forward(self, *args, **kwargs)
    with without_subclasses():
        weights: dict[int, Any] = {id(p): transfers.on_cpu(p) for p in self.parameters()}
    return hosting.call_on_cpu(forward, (copy.deepcopy(self, weights), *args), kwargs)
