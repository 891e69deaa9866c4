"""The wrappers that hosted tensors need in the rest of torch. They go on when `exact` is selected."""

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
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use, internals, subclasses

_OPTIONAL_PARTS: tuple[internals.Part, ...] = (
    "exact float64 in torch.compile",
    "exact float64 in torch.func",
    "reusing downloads of leaves",
)


def install_when_needed(edits: Edits) -> None:
    for part in _OPTIONAL_PARTS:  # so that `status()` names a lost one before it is needed
        internals.optional(edits, part)
    edits.stays = True  # hosted tensors may be alive inside `mpsshim.disabled()`
    modes.prepare()
    edits.when(facts.EXACT_WAS_SELECTED, _install)


def ensure() -> None:
    """Be ready for a hosted tensor that is about to be made."""
    facts.HOSTED.establish()


def _install(edits: Edits) -> None:
    later = first_use.deferred(edits)
    later.optional("exact float64 in modules", _cover_parameters)
    later.optional("reusing downloads", invalidation.install)
    later.optional("exact float64 in constructors and recurrent layers", bypasses.install)
    later.optional("exact float64 in fused optimizers", optimizers.install)
    # The first hosted tensor can be made inside one of these calls.
    edits.optional("exact float64 in hooks and custom functions", autograd.install)
    edits.optional("exact float64 in TorchScript", scripts.install)
    edits.optional("exact float64 in torch.compile", compiling.install)
    edits.optional("exact float64 in torch.func", transforms.install)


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


# No patch owns the class: its tensors outlive them all.
Edits("hosted tensors").when(facts.EXACT_WAS_SELECTED, lambda edits: members.install())
