"""Run MPS ops again on the CPU; report the first that disagrees and the first that makes a NaN.

Without it, a wrong kernel shows only as a model that does not learn. Opt-in, since ops then pass
through Python.
"""

import functools
import threading
from typing import Any

import torch

from ... import environment, events
from ...edits import Edits
from ..shared import cpu_ops
from . import routines
from .mode import Verifier
from .sampling import Sampler


def unneeded() -> str | None:
    return None if environment.mps_available() else "no MPS device"


def apply(edits: Edits) -> None:
    """A dispatch mode belongs to one thread: this one, those started later, and their backward."""
    verifier = Verifier(Sampler())
    verifier.__enter__()
    edits.on_undo(functools.partial(_stop, verifier))
    edits.wrap(threading.Thread, "_bootstrap_inner", functools.partial(_in_thread, verifier))
    routines.install(edits, verifier)
    cpu_ops.install(edits)  # the setting that a finding prints must work with `verify` alone


def probe() -> None:
    torch.tensor([-1.0], device="mps").sqrt()
    assert any(event.kind == "finding" for event in events.snapshot())


def _stop(verifier: Verifier) -> None:
    """Other threads keep the mode, which from now on passes every op through."""
    verifier.active = False
    if torch.utils._python_dispatch._get_current_dispatch_mode() is verifier:
        verifier.__exit__(None, None, None)


def _in_thread(verifier: Verifier, run: Any, thread: threading.Thread, /) -> None:
    torch._C._push_on_torch_dispatch_stack(verifier)
    try:
        run(thread)
    finally:
        if torch.utils._python_dispatch._get_current_dispatch_mode() is verifier:
            torch._C._pop_torch_dispatch_stack(None)
