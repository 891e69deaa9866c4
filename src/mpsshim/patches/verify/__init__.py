"""Run MPS ops again on the CPU; report those that disagree, and each op that makes a NaN.

Without it, a wrong kernel shows only as a model that does not learn. Opt-in, since every op then
passes through Python and waits for the GPU.
"""

import torch

from mpsshim.base import versions
from mpsshim.patches.verify.verifier import Verifier
from mpsshim.patching.edits import Edits
from mpsshim.recording import events


def unneeded() -> str | None:
    return None if versions.mps_available() else "no MPS device"


def apply(edits: Edits) -> None:
    Verifier().install(edits)


def probe() -> None:
    torch.tensor([-1.0], device="mps").sqrt()
    assert any(event.kind == "finding" for event in events.snapshot())
