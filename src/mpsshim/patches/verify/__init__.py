"""Run MPS ops again on the CPU; report those that disagree, and each op that makes a NaN.

Without it, a wrong kernel shows only as a model that does not learn. Opt-in, since every op then
passes through Python and waits for the GPU.
"""

import functools
from typing import Any

import torch

from mpsshim.base import versions
from mpsshim.checking import install
from mpsshim.patches.verify.verifier import Verifier
from mpsshim.patching.edits import Edits
from mpsshim.recording import events


def unneeded() -> str | None:
    return None if versions.mps_available() else "no MPS device"


def apply(edits: Edits) -> None:
    verifier = Verifier()
    install.watch(edits, verifier.handle)
    edits.wrap(torch.amp.GradScaler, "scale", functools.partial(_scale, verifier))


def probe() -> None:
    torch.tensor([-1.0], device="mps").sqrt()
    assert any(event.kind == "finding" for event in events.snapshot())


def _scale(verifier: Verifier, scale: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A gradient scaler lets gradients overflow on purpose, and skips those steps."""
    if scaler.is_enabled():
        verifier.nans.expects_overflow = True
    return scale(scaler, *args, **kwargs)
