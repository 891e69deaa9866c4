"""Check each new kind of call against the CPU, and repair one that is wrong or refused.

Without it, only the faults that are in a table are avoided. Opt-in, since every op then passes
through Python.
"""

import torch

from mpsshim.base import versions
from mpsshim.checking import install
from mpsshim.patches.heal.healer import Healer
from mpsshim.patching.edits import Edits


def unneeded() -> str | None:
    return None if versions.mps_available() else "no MPS device"


def apply(edits: Edits) -> None:
    install.watch(edits, Healer().handle)


def probe() -> None:
    x = torch.tensor([0.1, 0.5, 0.9])
    torch.testing.assert_close(torch.special.ndtri(x.to("mps")).cpu(), torch.special.ndtri(x))
