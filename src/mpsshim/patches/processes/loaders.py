"""Let a `DataLoader` collate MPS tensors in a worker, and pass over them when it pins a batch.

In a worker, `default_collate` and the collate functions that copy it, such as PyTorch Geometric's,
stack into `element.new(storage)`, where the storage is new shared memory on the element's device.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes.hosted.tensor import Hosted
from mpsshim.patches.processes import pickling
from mpsshim.patching.edits import Edits
from mpsshim.patching.facts import MPS_IS_USED
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use, internals, workers


def install(edits: Edits) -> None:
    for_batches: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
    new_shared = getattr(*workers.NEW_SHARED_STORAGE).__func__

    def new_storage(cls: type, size: int, *, device: Any = "cpu") -> Any:
        """Keep a batch of MPS tensors on the device."""
        if torch.device(device).type != "mps":
            return new_shared(cls, size, device=device)
        storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        for_batches.add(storage)
        return storage

    def new_tensor(new: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Give a batch of hosted tensors memory of its own, since it cannot lie in the device's."""
        if isinstance(t, Hosted) and args and torch.is_storage(args[0]):
            is_typed = isinstance(args[0], torch.TypedStorage)
            storage = internals.untyped(args[0]) if is_typed else args[0]
            if storage in for_batches:
                return t.new_empty(storage.nbytes() // t.element_size())
        return new(t, *args, **kwargs)

    later = first_use.deferred(edits)
    later.wrap(Tensor, "new", new_tensor)
    later.wrap(*workers.PIN_BATCH, _pin)
    edits.when(MPS_IS_USED, lambda e: e.set(*workers.NEW_SHARED_STORAGE, classmethod(new_storage)))


def _pin(pin: Function, /, data: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(data, Tensor) and pickling.is_on_mps(data):
        return data
    return pin(data, *args, **kwargs)
