"""Run MPS ops again on the CPU; report the first that disagrees and the first that makes a NaN.

Without it, a wrong kernel shows only as a model that does not learn. Opt-in, since ops then pass
through Python.
"""

import functools
import threading
from typing import Any

import torch

from mpsshim.base import versions
from mpsshim.ops import forced_to_cpu
from mpsshim.patches.verify import routines
from mpsshim.patches.verify.mode import Verifier
from mpsshim.patches.verify.sampling import Sampler
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals
from mpsshim.recording import events


def unneeded() -> str | None:
    return None if versions.mps_available() else "no MPS device"


def apply(edits: Edits) -> None:
    """Enter the dispatch mode in this thread, in those started later, and in their backward."""
    internals.require("dispatch modes", "the precision check", "Python kernels")
    verifier = Verifier(Sampler())
    verifier.__enter__()  # type: ignore[no-untyped-call]
    edits.on_undo(functools.partial(_stop, verifier))
    edits.wrap(threading.Thread, "_bootstrap_inner", functools.partial(_in_thread, verifier))
    edits.optional("skipping routine work", functools.partial(routines.install, verifier))
    forced_to_cpu.install(edits)  # the setting that a finding prints must work with `verify` alone


def probe() -> None:
    torch.tensor([-1.0], device="mps").sqrt()
    assert any(event.kind == "finding" for event in events.snapshot())


def _stop(verifier: Verifier) -> None:
    """Other threads keep the mode, which from now on passes every op through."""
    verifier.active = False
    if internals.current_mode() is verifier:
        verifier.__exit__(None, None, None)


def _in_thread(verifier: Verifier, run: Any, thread: threading.Thread, /) -> None:
    internals.push_mode(verifier)
    try:
        run(thread)
    finally:
        if internals.current_mode() is verifier:
            internals.pop_mode(None)
