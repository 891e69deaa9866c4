"""`MPSSHIM_CPU_OPS`: ops that the user wants on the CPU although MPS has a kernel."""

import functools
import threading
from types import ModuleType
from typing import Any

from mpsshim.base import settings
from mpsshim.base.stderr import nearest, warn
from mpsshim.ops import cpu_fallback
from mpsshim.patching.edits import Edits
from mpsshim.patching.shared_edits import shared
from mpsshim.pytorch import internals, kernels

VARIABLE = "MPSSHIM_CPU_OPS"
# A CPU fallback is itself made of these.
_NEEDED_BY_THE_FALLBACK = {
    "copy",
    "_to_copy",
    "to",
    "empty",
    "empty_strided",
    "empty_like",
    "resize",
}
_thread = threading.local()
_patches: dict[str, None] = {}  # the patches that have called `install`


def install(edits: Edits) -> None:
    _register(edits)
    edits.put(_patches, edits.name, None)


@shared
def _register(edits: Edits) -> None:
    for word in settings.words(VARIABLE):
        namespace = word.partition("::")[0].lower() if "::" in word else "aten"
        if namespace == "aten":
            _send(edits, word, namespace)
        else:
            edits.when_imported(namespace, functools.partial(_send_once_loaded, edits, word))


def _send_once_loaded(edits: Edits, word: str, package: ModuleType) -> None:
    _send(edits, word, package.__name__)


def _send(edits: Edits, word: str, namespace: str) -> None:
    """Send an op to the CPU: every overload and the in-place form, whichever was named."""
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
        every = (n for n in internals.all_ops() if n.startswith(prefix))
        known = {n.removeprefix(prefix).partition(".")[0] for n in every} or {"?"}
        warn(f"{VARIABLE}: no op is called {word}; did you mean {nearest(base, known)}?")
    elif base in _NEEDED_BY_THE_FALLBACK or not movable:
        warn(f"{VARIABLE}: {word} only allocates, copies or views memory, and stays on the device")
    else:
        for name in movable:
            kernels.intercept(edits, name, _on_cpu, rank=10, above_autograd=True)


def _on_cpu(op: internals.OpOverload, native: kernels.Native, /, *args: Any, **kwargs: Any) -> Any:
    if native is not None and getattr(_thread, "falling_back", False):
        return native(*args, **kwargs)  # the backend uses this op to make the copies
    _thread.falling_back = True
    try:
        return cpu_fallback.on_cpu(op, args, kwargs, min(_patches), VARIABLE, asked=True)
    finally:
        _thread.falling_back = False
