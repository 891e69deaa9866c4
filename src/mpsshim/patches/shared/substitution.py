"""Wrappers through which a dtype that MPS lacks is replaced by one that it has.

`narrow_float64` and `kernel_limits` each add their dtypes to one table, read by one set of wrappers.
"""

import functools

import torch

from ...edits import Edits
from ...leases import shared
from . import casts, checkpoints, factories
from .substitutes import SUBSTITUTES, Substitute


def substitute(edits: Edits, dtypes: dict[torch.dtype, torch.dtype]) -> None:
    for asked, instead in dtypes.items():
        edits.on_undo(functools.partial(SUBSTITUTES.pop, asked, None))
        SUBSTITUTES[asked] = Substitute(instead, edits.name)
    casts.install(edits)
    _install(edits)


@shared
def _install(edits: Edits) -> None:
    factories.install(edits)
    checkpoints.install(edits)
