"""Pinned memory before torch 2.14, where asking for it fails or gives an MPS tensor."""

from typing import Any

from torch import Tensor

from ... import environment, events
from ...edits import Edits
from ...leases import shared
from . import operands


def is_broken() -> bool:
    return environment.mps_available() and environment.torch_is("<2.14")


@shared
def install(edits: Edits) -> None:
    if is_broken():
        edits.wrap(Tensor, "pin_memory", _pin_memory)


def _pin_memory(pin: Any, t: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """A Mac's memory is unified, so an ordinary copy serves as well."""
    if not t.is_cpu:
        return pin(t, *args, **kwargs)
    what = "pin_memory() made an ordinary copy"
    events.record("torch_api", "workaround", what, nbytes=operands.nbytes(t))
    return t.clone()
