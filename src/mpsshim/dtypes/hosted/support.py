"""The wrappers that hosted tensors need in the rest of torch. They go on when `exact` is selected."""

import functools
import threading
from typing import Any

from torch import Tensor, nn

from mpsshim.dtypes import modes
from mpsshim.dtypes.hosted import (
    autograd,
    bypasses,
    compiling,
    invalidation,
    members,
    optimizers,
    scripts,
    transforms,
)
from mpsshim.dtypes.hosted.tensor import Hosted, alias, host
from mpsshim.patching.edits import Edits, one_batch
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, subclasses

_OPTIONAL_PARTS: tuple[internals.Part, ...] = (
    "exact float64 in torch.compile",
    "exact float64 in torch.func",
    "reusing downloads of leaves",
)
_lock = threading.RLock()
_waiting: dict[str, Edits] = {}  # the edits that will take the wrappers, until they have them


def install_when_needed(edits: Edits) -> None:
    for part in _OPTIONAL_PARTS:  # so that `status()` names a lost one before it is needed
        internals.optional(edits, part)
    edits.put(_waiting, "edits", edits)
    modes.before_exact(edits, ensure)


def ensure() -> None:
    """Be ready for hosted tensors."""
    _complete_class()
    with _lock:
        if (edits := _waiting.pop("edits", None)) is not None:
            _install(edits)


def is_in_use() -> bool:
    """Whether there may be hosted tensors."""
    return bool(_complete_class.cache_info().currsize)


@one_batch()
def _install(edits: Edits) -> None:
    edits.optional("exact float64 in modules", _cover_parameters)
    edits.optional("reusing downloads", invalidation.install)
    edits.optional("exact float64 in hooks and custom functions", autograd.install)
    edits.optional("exact float64 in constructors and recurrent layers", bypasses.install)
    edits.optional("exact float64 in fused optimizers", optimizers.install)
    edits.optional("exact float64 in TorchScript", scripts.install)
    edits.optional("exact float64 in torch.compile", compiling.install)
    edits.optional("exact float64 in torch.func", transforms.install)


@functools.cache
def _complete_class() -> None:
    internals.require("exact float64")
    members.install()


def _cover_parameters(edits: Edits) -> None:
    for owner, name, wrapper in (
        (nn.Parameter, "__new__", _new_parameter),
        (*subclasses.MAKE_SUBCLASS, _make_subclass),
    ):
        edits.set(owner, name, getattr(owner, name))  # the function, out of its `staticmethod`
        edits.wrap(owner, name, wrapper)


def _new_parameter(new: Function, /, cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Make a true `Parameter` of hosted data; for other subclasses torch only sets a flag."""
    data = args[0] if args else kwargs.get("data")
    if not (isinstance(data, Hosted) and data.plain_class in (Tensor, nn.Parameter)):
        return new(cls, *args, **kwargs)
    kwargs.pop("data", None)
    return host(new(cls, alias(data).detach(), *args[1:], **kwargs))


def _make_subclass(make: Function, /, cls: Any, data: Tensor, *args: Any, **kwargs: Any) -> Any:
    made = make(cls, data, *args, **kwargs)
    return host(made) if isinstance(data, Hosted) else made
