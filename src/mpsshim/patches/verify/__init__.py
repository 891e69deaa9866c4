"""Run MPS ops again on the CPU; report those that disagree, and each op that makes a NaN.

Without it, a wrong kernel shows only as a model that does not learn. Opt-in, since every op then
passes through Python and waits for the GPU.
"""

import functools
import threading
from typing import Any

import torch

from mpsshim.base import versions
from mpsshim.ops import forced_to_cpu
from mpsshim.patches.verify import higher_order, rerun
from mpsshim.patches.verify.mode import Verifier
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals
from mpsshim.recording import events


def unneeded() -> str | None:
    return None if versions.mps_available() else "no MPS device"


def apply(edits: Edits) -> None:
    """Enter the dispatch mode in this thread, in those started later, and in their backward."""
    internals.require("dispatch modes", "the precision check", "Python kernels")
    verifier = Verifier()
    verifier.__enter__()  # type: ignore[no-untyped-call]
    edits.on_undo(functools.partial(_stop, verifier))
    edits.wrap(threading.Thread, "_bootstrap_inner", verifier.run)
    edits.wrap(torch.amp.GradScaler, "scale", functools.partial(_scale, verifier))
    higher_order.install(verifier, edits)
    rerun.hide_warnings(edits)
    forced_to_cpu.install(edits)  # the setting that a finding prints must work with `verify` alone


def probe() -> None:
    torch.tensor([-1.0], device="mps").sqrt()
    assert any(event.kind == "finding" for event in events.snapshot())


def _stop(verifier: Verifier) -> None:
    """Other threads keep the mode, which from now on passes every op through."""
    verifier.active = False
    if internals.current_mode() is verifier:
        verifier.__exit__(None, None, None)


def _scale(verifier: Verifier, scale: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A gradient scaler lets gradients overflow on purpose, and skips those steps."""
    if scaler.is_enabled():
        verifier.nans.expects_overflow = True
    return scale(scaler, *args, **kwargs)
