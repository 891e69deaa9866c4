"""Give TorchScript and exported programs the remedies that are Python wrappers, which they skip."""

from typing import Any

import torch.fx

from mpsshim.patches.kernel_bugs import inner_calls
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import compiler, first_use, internals, operands, scripts


def install(edits: Edits) -> None:
    internals.require("Python kernels", "backward passes")
    deferred = first_use.deferred(edits)
    for kind in scripts.CLASSES:
        deferred.wrap(kind, "__call__", _call)
    deferred.wrap(torch.fx.GraphModule, "__call__", _call_graph)


def _call(run: Function, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    with internals.without_torch_function():
        found = operands.tensors((args, kwargs))
        is_given_mps = any(t.is_mps and not compiler.is_symbolic(t) for t in found)
    if not is_given_mps:
        return run(script, *args, **kwargs)
    with inner_calls.covered():
        return run(script, *args, **kwargs)


def _call_graph(inherited: Function, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a graph through the present `Module.__call__`, which tracers replace."""
    return _call(torch.nn.Module.__call__, graph, *args, **kwargs)
