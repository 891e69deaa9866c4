"""Warn a program that counts on writes that other processes see, which MPS memory cannot give.

torch itself raises in some releases, and in others does nothing and says that the tensor is shared.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from mpsshim.dtypes.hosted.tensor import Hosted
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use, internals
from mpsshim.recording import callsites, events

_WARNING = (
    "mpsshim: share_memory_() cannot share an MPS tensor. Other processes get copies, and do not "
    "see each other's writes, so Hogwild training would train separate weights. Keep what must be "
    "shared on the CPU, or send it again after each change."
)

_has_shared_a_parameter = False


def install(edits: Edits) -> None:
    """Wrap the tensor's method at once, since a model may be shared before it goes to MPS."""
    global _has_shared_a_parameter
    _has_shared_a_parameter = False
    edits.wrap(Tensor, "share_memory_", _share_tensor)
    first_use.deferred(edits).wrap(torch.UntypedStorage, "share_memory_", _share_storage)


def note_sent_parameter() -> None:
    """Warn of sending a parameter that may have been shared, as by `share_memory().to("mps")`."""
    if _has_shared_a_parameter:
        what = "a parameter was sent to another process as a copy"
        events.record("processes", "note", what, message="not-shared")
        _warn()


def _share_tensor(share: Function, t: Tensor, /) -> Any:
    global _has_shared_a_parameter
    with internals.without_torch_function():
        on_mps = isinstance(t, Hosted) or t.is_mps
    if on_mps:
        _decline()
        return t
    if isinstance(t, nn.Parameter):
        _has_shared_a_parameter = True
    return share(t)


def _share_storage(
    share: Function, storage: torch.UntypedStorage, /, *args: Any, **kwargs: Any
) -> Any:
    if storage.device.type != "mps":
        return share(storage, *args, **kwargs)
    _decline()
    return storage


def _decline() -> None:
    what, advice = "share_memory_() shared nothing", "keep what processes must share on the CPU"
    events.record("processes", "workaround", what, advice=advice, message="not-shared")
    _warn()


def _warn() -> None:
    """Warn at the program's own line, and so by default once for a whole model."""
    nearest, user = callsites.frames()
    if (frame := user or nearest) is None:
        return warnings.warn(_WARNING, stacklevel=1)
    names, file = frame.f_globals, frame.f_code.co_filename
    shown = names.setdefault("__warningregistry__", {})
    module = names.get("__name__", file)
    warnings.warn_explicit(_WARNING, UserWarning, file, frame.f_lineno, module, shown)
