"""`MPSSHIM_CPU_OPS`: ops that the user wants on the CPU although MPS has a kernel."""

import threading
from typing import Any

import torch

from _mpsshim_boot import nearest, warn

from ... import settings
from ...edits import Edits
from ...leases import shared
from . import kernels, trips

VARIABLE = "MPSSHIM_CPU_OPS"
# A trip is made of these.
_NEEDED_FOR_A_TRIP = {"copy", "_to_copy", "to", "empty", "empty_strided", "empty_like", "resize"}
_thread = threading.local()


@shared
def install(edits: Edits) -> None:
    for word in settings.words(VARIABLE):
        namespace = word.partition("::")[0].lower() if "::" in word else "aten"
        if namespace == "aten":
            _send(edits, word, namespace)
        else:
            edits.when_imported(namespace, lambda _, w=word, n=namespace: _send(edits, w, n))  # type: ignore[misc]


def _send(edits: Edits, word: str, namespace: str) -> None:
    """Every overload and the in-place form go too, whichever of them was named."""
    path = word.lower().rpartition("::")[2]
    for prefix in ("torch.", "ops.", "aten.", "nn.functional.", "tensor.", "f."):
        path = path.removeprefix(prefix)
    for module in ("linalg", "special", "fft"):
        path = path.replace(f"{module}.", f"{module}_")
    base = path.partition(".")[0].removesuffix("_")
    names = [n for suffix in ("", "_") for n in kernels.overloads(f"{namespace}::{base}{suffix}")]
    movable = [name for name in names if not kernels.resolve(name).is_view]
    if not names:
        prefix = f"{namespace}::"
        every = (n for n in torch._C._dispatch_get_all_op_names() if n.startswith(prefix))
        known = {n.removeprefix(prefix).partition(".")[0] for n in every} or {"?"}
        warn(f"{VARIABLE}: no op is called {word}; did you mean {nearest(base, known)}?")
    elif base in _NEEDED_FOR_A_TRIP or not movable:
        warn(f"{VARIABLE}: {word} only allocates, copies or views memory, and stays on the device")
    else:
        for name in movable:
            kernels.intercept(edits, name, _on_cpu, rank=10, whole=True)


def _on_cpu(op: Any, native: Any, /, *args: Any, **kwargs: Any) -> Any:
    if native is not None and getattr(_thread, "travelling", False):
        return native(*args, **kwargs)  # the backend uses this op to make the copies
    _thread.travelling = True
    try:
        return trips.on_cpu(op, args, kwargs, "missing_ops", VARIABLE, asked=True)
    finally:
        _thread.travelling = False
