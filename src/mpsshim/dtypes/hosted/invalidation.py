"""Tell `transfers.py` of the writes that a tensor's version does not count."""

from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes.hosted import transfers
from mpsshim.dtypes.hosted.tensor import Hosted, host, set_data
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import operands, schemas
from mpsshim.pytorch.internals import without_torch_function
from mpsshim.pytorch.subclasses import DATA

_UNCOUNTED_WRITERS = r"^(\w*(batch|instance)_norm(?!\w*backward)\w*|_fused_\w+_|_amp_\w+_)\("
# Each gives an alias that has a version of its own. `copy.copy` goes through `untyped_storage`.
_MAKE_ALIASES = (
    *("set_", "untyped_storage", "__dlpack__"),
    *("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"),
)


class _Data(property):
    """Stands in for `Tensor.data`. Subclasses' handlers expect a descriptor that has a name."""

    __name__ = "data"


def install(edits: Edits) -> None:
    for owner in (Tensor, Hosted):
        edits.set(owner, "data", _Data(_get_data, _set_data, DATA.__delete__))
    for name in schemas.op_names(_UNCOUNTED_WRITERS):
        edits.wrap_if_present(torch, name, _forget_copies)
    for name in _MAKE_ALIASES:
        for home in (Tensor, torch):
            edits.wrap_if_present(home, name, _note_aliases)
    edits.wrap(torch.utils, "swap_tensors", _forget_copies)
    edits.put(transfers.writes_are_watched, edits.name, None)
    edits.on_undo(transfers.forget_all)


def _get_data(t: Tensor) -> Any:
    with without_torch_function():
        if isinstance(t, Hosted) or t.is_mps:
            transfers.note_alias(t)
        if isinstance(t, Hosted):
            return host(DATA.__get__(t))
    return DATA.__get__(t)


def _set_data(t: Tensor, value: Tensor) -> None:
    """This can also make a tensor hosted, which is how `Module.to` converts a parameter."""
    _tell(transfers.note_alias, (t, value))
    if isinstance(t, Hosted) or isinstance(value, Hosted):
        set_data(t, value)
    else:
        DATA.__set__(t, value)


def _note_aliases(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    _tell(transfers.note_alias, (args, kwargs))
    return function(*args, **kwargs)


def _forget_copies(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Before the call, since torch refuses to swap a tensor that has a weak reference."""
    if transfers.has_copies():
        _tell(transfers.forget, (args, kwargs))
    return function(*args, **kwargs)


def _tell(note: Function, arguments: Any) -> None:
    with without_torch_function():
        for t in operands.tensors(arguments):
            if isinstance(t, Hosted) or t.is_mps:
                note(t)
