"""Where MPS has no COO tensors, host an embedding table whose gradient is to be sparse.

torch keeps a gradient on its parameter's device, so the table must be where the gradient can be.
The rows that are looked up go to the GPU. A layer's table is hosted as it reaches MPS, before an
optimizer, a `state_dict()` or a graph has taken hold of its memory; any other at its first lookup.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpsshim.base import settings
from mpsshim.dtypes.hosted import hosting, layouts, support
from mpsshim.dtypes.hosted.tensor import is_hosted
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use

_SPARSE_POSITION = {"embedding": 6, "embedding_bag": 7}
_LAYERS = (nn.Embedding, nn.EmbeddingBag)


def install(edits: Edits) -> None:
    for name in _SPARSE_POSITION:
        first_use.deferred(edits).wrap(F, name, _look_up)
    # These can be the program's first way onto the device, and act when it has been taken.
    edits.wrap(nn.Module, "to", _then_host_tables)
    for layer in _LAYERS:
        edits.wrap(layer, "__init__", _then_host_tables)


def _then_host_tables(method: Function, /, self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    result = method(self, *args, **kwargs)
    for layer in nn.Module.modules(self):
        if isinstance(layer, _LAYERS) and layer.sparse and not settings.strict("cpu"):
            table = dict(layer.named_parameters(recurse=False)).get("weight")
            if type(table) is nn.Parameter and table.is_mps and table.requires_grad:
                layouts.note_hosting()
                support.ensure()
                hosting.host_in_place(table)
    return result


def _look_up(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    position = _SPARSE_POSITION[function.__name__]
    if not (args[position] if len(args) > position else kwargs.get("sparse")):
        return function(*args, **kwargs)
    table: Tensor = args[1] if len(args) > 1 else kwargs["weight"]
    if table.is_mps and not is_hosted(table) and table.requires_grad and torch.is_grad_enabled():
        layouts.note_hosting()
        support.ensure()
        if not table.is_leaf:
            return hosting.call_on_cpu(function, *_with_dense_gradient(args, kwargs, position))
        hosting.host_in_place(table)
    if is_hosted(table):
        return hosting.call_on_cpu(function, args, kwargs)
    return function(*args, **kwargs)


def _with_dense_gradient(args: Any, kwargs: Any, position: int) -> tuple[Any, Any]:
    """Turn `sparse` off for a computed table, whose own ops need a gradient on the device."""
    if len(args) > position:
        return (*args[:position], False, *args[position + 1 :]), kwargs
    return args, {**kwargs, "sparse": False}
