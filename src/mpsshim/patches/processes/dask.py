"""Have dask pickle an MPS tensor. Its own way goes through `.numpy()`, which MPS refuses."""

import types
from typing import Any

from torch import Tensor

from mpsshim.patches.processes import pickling
from mpsshim.patching import pause
from mpsshim.patching.edits import Edits


def install(edits: Edits) -> None:
    def cover(module: types.ModuleType) -> None:
        register, own = module.dask_serialize.register, module.dask_serialize.dispatch(Tensor)

        def serialize(t: Tensor) -> Any:
            if pickling.is_on_mps(t) and not pause.is_on:
                raise NotImplementedError  # dask then tries its next serializer
            return own(t)

        register(Tensor, serialize)
        edits.on_undo(lambda: register(Tensor, own))

    edits.when_imported("distributed.protocol.torch", cover)
