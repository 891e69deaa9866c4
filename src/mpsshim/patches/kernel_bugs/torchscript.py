"""Give TorchScript and exported programs the remedies that are Python wrappers, which they skip.

They stand on a dispatch key that is on only while a graph runs on MPS, so eager code pays nothing.
"""

import functools
from typing import Any

import torch.fx

from mpsshim.ops.workarounds import Guard, Workaround
from mpsshim.patching import facts, pause
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import compiler, first_use, internals, kernels, operands, scripts

_KEY = "TESTING_ONLY_GenericWrapper"  # free, and above autocast and autograd, as a wrapper is


def install(edits: Edits, rows: list[Workaround]) -> None:
    internals.require("Python kernels", "backward passes")
    edits.when(facts.GRAPH_RAN_ON_MPS, functools.partial(_register, rows))
    deferred = first_use.deferred(edits)
    for kind in scripts.CLASSES:
        deferred.wrap(kind, "__call__", _call)
    deferred.wrap(torch.fx.GraphModule, "__call__", _call_graph)


def _register(rows: list[Workaround], edits: Edits) -> None:
    guards: dict[str, Guard] = {}  # several functions may stand for one op
    for row in rows:
        for path in row.functions.split() if row.precheck else ():
            guard = Guard(path)
            guard = guards.setdefault(guard.op, guard)
            guard.use({**guard.rows, row: edits.name.partition(".")[0]})
    handlers = {op: functools.partial(_handle, guard) for op, guard in guards.items()}
    kernels.intercept_all_on_free_key(edits, _KEY, handlers)


def _call(run: Function, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    with internals.without_torch_function():
        found = operands.tensors((args, kwargs))
        is_given_mps = any(t.is_mps and not compiler.is_symbolic(t) for t in found)
    if not is_given_mps:
        return run(script, *args, **kwargs)
    facts.GRAPH_RAN_ON_MPS.establish()
    with internals.include_key(internals.parse_key(_KEY)):
        return run(script, *args, **kwargs)


def _call_graph(inherited: Function, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a graph through the present `Module.__call__`, which tracers replace."""
    return _call(torch.nn.Module.__call__, graph, *args, **kwargs)


def _handle(guard: Guard, native: Function, /, *args: Any, **kwargs: Any) -> Any:
    with internals.without_torch_function():
        return native(*args, **kwargs) if pause.is_on else guard.call(native, *args, **kwargs)
