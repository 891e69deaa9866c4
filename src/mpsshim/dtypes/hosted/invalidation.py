"""Tell `transfers.py` of the writes that a tensor's version does not count."""

from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes.hosted import transfers
from mpsshim.dtypes.hosted.tensor import Hosted, host, set_data
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import schemas
from mpsshim.pytorch.internals import without_torch_function
from mpsshim.pytorch.subclasses import DATA

_UNCOUNTED_WRITERS = r"^(batch_norm|instance_norm|native_batch_norm|_fused_\w+_|_amp_\w+_)\("


class _Data:
    """Stands in for `Tensor.data`. Setting it can also make a tensor hosted, as `Module.to` needs."""

    __name__ = "data"
    __objclass__ = DATA.__objclass__

    def __get__(self, t: Tensor | None, owner: type | None = None) -> Any:
        if t is None:
            return self
        with without_torch_function():
            if isinstance(t, Hosted) or t.is_mps:
                transfers.note_alias(t)
            if isinstance(t, Hosted):
                return host(DATA.__get__(t))
        return DATA.__get__(t)

    def __set__(self, t: Tensor, value: Tensor) -> None:
        with without_torch_function():
            for each in (t, value):
                if isinstance(each, Hosted) or getattr(each, "is_mps", False):
                    transfers.note_alias(each)
        if isinstance(t, Hosted) or isinstance(value, Hosted):
            set_data(t, value)
        else:
            DATA.__set__(t, value)


def install(edits: Edits) -> None:
    for owner in (Tensor, Hosted):
        edits.set(owner, "data", _Data())
    for name in schemas.op_names(_UNCOUNTED_WRITERS):
        edits.wrap_if_present(torch, name, _forget_copies)
    edits.wrap(torch.utils, "swap_tensors", _forget_copies)
    edits.put(transfers.writes_are_watched, edits.name, None)
    edits.on_undo(transfers.forget_all)


def _forget_copies(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    finally:
        transfers.forget_all()
