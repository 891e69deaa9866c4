"""Where MPS has no COO tensors, host an embedding table whose gradient is to be sparse.

torch keeps a gradient on its parameter's device, so the table must be where the gradient can be.
The rows that are looked up go to the GPU.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpsshim.dtypes.hosted import hosting, layouts, support
from mpsshim.dtypes.hosted.tensor import is_hosted
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function

_SPARSE_POSITION = {"embedding": 6, "embedding_bag": 7}


def install(edits: Edits) -> None:
    for name in _SPARSE_POSITION:
        edits.wrap(F, name, _look_up)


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
    """The ops that computed this table need a gradient on the device; its values are the same."""
    if len(args) > position:
        return (*args[:position], False, *args[position + 1 :]), kwargs
    return args, {**kwargs, "sparse": False}
