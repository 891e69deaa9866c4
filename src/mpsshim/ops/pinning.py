"""Pinned memory before torch 2.14, where asking for it fails or gives an MPS tensor."""

import functools
from typing import Any

from torch import Tensor

from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import operands, quirks


def install(edits: Edits) -> None:
    if quirks.pinning_is_broken():
        edits.wrap(Tensor, "pin_memory", functools.partial(_pin_memory, edits))


def _pin_memory(edits: Edits, pin: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Make an ordinary copy, which serves as well in a Mac's unified memory."""
    if not t.is_cpu:
        return pin(t, *args, **kwargs)
    what = "pin_memory() made an ordinary copy"
    edits.record("workaround", what, nbytes=operands.nbytes(t))
    return t.clone()
