"""A graph that `torch.compile` or TorchScript's fuser cannot compile for MPS runs uncompiled.

Without it: "BackendCompilerFailed", from every graph before torch 2.7 and from some since, and "Unknown
device for graph fuser". The compiler's Metal backend is tracked in
https://github.com/pytorch/pytorch/issues/150121.
"""

import traceback
from typing import Any

import torch

from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import compiler, first_use, internals, operands, scripts
from mpsshim.recording import callsites, events

_PATCH = "compile"


def apply(edits: Edits) -> None:
    later = first_use.deferred(edits)
    edits.when_imported(compiler.MODULE, lambda _: later.wrap(*compiler.backend_call(), _compile))
    internals.optional(later, "TorchScript", _cover_scripts)


def probe() -> None:
    with scripts.legacy_fuser():
        script = torch.jit.CompilationUnit("def f(x):\n  return x * x + x\n")
        assert script.f(torch.ones(2, device="mps")).tolist() == [2, 2]


def _compile(call_backend: Function, output: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The program has been traced by now, so what fails here is the backend."""
    values = operands.tensors(compiler.traced_values(graph))
    if output.export or not any(t.device.type == "mps" for t in values):
        return call_backend(output, graph, *args, **kwargs)
    try:
        with compiler.backward_compiled_at_once():  # later, there would be no way back
            return call_backend(output, graph, *args, **kwargs)
    except compiler.backend_error() as error:
        cause = error.inner_exception
        if _was_raised_by_the_user(cause):
            raise
        reason = f"{type(cause).__name__}: {cause}".splitlines()[0]
    what = "torch.compile could not compile a graph for MPS, so it ran uncompiled"
    events.record(_PATCH, "workaround", what, name=reason[:200], message="uncompiled")
    return compiler.uncompiled(graph)


def _was_raised_by_the_user(error: BaseException) -> bool:
    """As in a backend, or the backward of a function, that is the program's own."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(map(callsites.is_users, files[-1:]))


def _cover_scripts(edits: Edits) -> None:
    for kind in scripts.CLASSES:
        edits.wrap(kind, "__call__", _call_script)


def _call_script(run: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not (scripts.uses_legacy_fuser() and _works_on_mps(*args, **kwargs)):
        return run(*args, **kwargs)
    what = "TorchScript's fuser does not know MPS, so a graph ran without it"
    events.record(_PATCH, "workaround", what, message="uncompiled")
    with scripts.unoptimized():
        return run(*args, **kwargs)


def _works_on_mps(script: Any, /, *args: Any, **kwargs: Any) -> bool:
    if (facts := scripts.facts_of(script)) is None:
        return False
    state = [scripts.read(scripts.owner_of(script), path) for path in facts.attributes]
    names_mps = facts.names_mps or any(map(operands.names_mps, (*args, *kwargs.values())))
    return names_mps or compiler.has_real_mps_tensor((args, kwargs, state, facts.constants))
