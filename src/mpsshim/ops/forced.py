"""`MPSSHIM_CPU_OPS` and `MPSSHIM_CONTIGUOUS_OPS`: a remedy that the user chooses for an op."""

import functools
import threading
from types import ModuleType
from typing import Any

import torch

from mpsshim.base import settings
from mpsshim.base.stderr import nearest, warn
from mpsshim.ops import contiguous, cpu_fallback, cpu_forms
from mpsshim.patching import pause
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.patching.shared_edits import shared
from mpsshim.pytorch import internals, kernels, operands
from mpsshim.recording import events
from mpsshim.recording.op_settings import CONTIGUOUS_OPS, CPU_OPS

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
_handlers: dict[str, kernels.Handler] = {}  # by the overload's name
_patches: dict[str, None] = {}  # the patches that have called `install`


def install(edits: Edits) -> None:
    _register(edits)
    edits.put(_patches, edits.name, None)


def can_force(name: str) -> bool:
    """Whether the variables take the op with this name."""
    return name.removesuffix("_") not in _NEEDED_BY_THE_FALLBACK


@shared
def _register(edits: Edits) -> None:
    if settings.words(CONTIGUOUS_OPS) or settings.words(CPU_OPS):
        edits.wrap(torch.library.Library, "impl", _register_under_the_remedy)
    for variable in (CONTIGUOUS_OPS, CPU_OPS):
        for word in settings.words(variable):
            namespace = word.partition("::")[0].lower() if "::" in word else "aten"
            force = functools.partial(_force, edits, variable, word)
            if namespace == "aten":
                force(None)
            else:
                edits.when_imported(namespace, force)


def _force(edits: Edits, variable: str, word: str, package: ModuleType | None) -> None:
    """Give an op its remedy: every overload and the in-place form, whichever was named."""
    namespace = package.__name__ if package else "aten"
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
        warn(f"{variable}: no op is called {word}; did you mean {nearest(base, known)}?")
    elif not can_force(base) or not movable:
        warn(f"{variable}: {word} only allocates, copies or views memory, and stays on the device")
    elif variable == CONTIGUOUS_OPS:
        for name in movable:
            kernels.intercept(edits, name, _on_fresh_operands, rank=9)
            edits.put(_handlers, name, _on_fresh_operands)
    else:
        for name in (*movable, *cpu_forms.backward_ops_of(base)):
            kernels.intercept(edits, name, _on_cpu, rank=10, above_autograd=True)
            edits.put(_handlers, name, _on_cpu)


def _register_under_the_remedy(
    impl: Function, library: Any, /, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any
) -> Any:
    """Give the remedy to a kernel that the program registers later, since it replaces ours."""
    name = op_name.name() if isinstance(op_name, internals.OpOverload) else str(op_name)
    name = f"{library.ns}::{name.rpartition('::')[2].removesuffix('.default')}"
    is_for_mps = (dispatch_key or library.dispatch_key) == "MPS"
    if not is_for_mps or name not in _handlers or fn is torch.library.fallthrough_kernel:
        return impl(library, op_name, fn, dispatch_key, **options)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if pause.is_on or name not in _handlers:  # or the patch has been turned off
            return fn(*args, **kwargs)
        keys = args[: int(options.get("with_keyset", False))]
        native = functools.partial(fn, *keys)
        return _handlers[name](kernels.resolve(name), native, *args[len(keys) :], **kwargs)

    return impl(library, op_name, kernel, dispatch_key, **options)


def _on_cpu(op: internals.OpOverload, native: kernels.Native, /, *args: Any, **kwargs: Any) -> Any:
    if native is not None and getattr(_thread, "falling_back", False):
        return native(*args, **kwargs)  # the backend uses this op to make the copies
    _thread.falling_back = True
    try:
        return cpu_fallback.on_cpu(
            cpu_forms.of(op), args, kwargs, min(_patches), CPU_OPS, asked=True
        )
    finally:
        _thread.falling_back = False


def _on_fresh_operands(
    op: internals.OpOverload, native: kernels.Native, /, *args: Any, **kwargs: Any
) -> Any:
    if native is None:
        return _on_cpu(op, native, *args, **kwargs)
    if getattr(_thread, "copying", None) is op or contiguous.are_plain(args, kwargs):
        return native(*args, **kwargs)
    before, _thread.copying = getattr(_thread, "copying", None), op  # `clone` may be the op
    try:
        result = contiguous.keeping_layout(op, args, kwargs, via=native)
    finally:
        _thread.copying = before
    what = f"{operands.name_of(op)} was given contiguous operands ({CONTIGUOUS_OPS})"
    events.record(min(_patches), "workaround", what, nbytes=operands.nbytes(result))
    return result
