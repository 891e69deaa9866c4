"""Give the remedies that are Python wrappers to TorchScript, exported programs and `vmap`.

The first two skip the wrappers, and `vmap` hides from them how large a tensor really is.
"""

from typing import Any

import torch.fx

from mpsshim.patches.kernel_bugs import inner_calls
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import compiler, first_use, functorch, internals, scripts


def cover_scripts(edits: Edits) -> None:
    internals.require("Python kernels", "backward passes")
    deferred = first_use.deferred(edits)
    for kind in scripts.CLASSES:
        deferred.wrap(kind, "__call__", _call_script)
    deferred.wrap(torch.fx.GraphModule, "__call__", _call_graph)


def cover_vmap(edits: Edits) -> None:
    internals.require("Python kernels", "backward passes")
    first_use.deferred(edits).wrap(*functorch.FLAT_VMAP, _call)


def _call(run: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not compiler.has_real_mps_tensor((args, kwargs)):
        return run(*args, **kwargs)
    with inner_calls.covered():
        return run(*args, **kwargs)


def _call_script(run: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Once optimized, a script has backward formulas of its own, which no remedy would reach."""
    if not compiler.has_real_mps_tensor((args, kwargs)):
        return run(*args, **kwargs)
    with inner_calls.covered(), scripts.unoptimized():
        return run(*args, **kwargs)


def _call_graph(inherited: Function, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a graph through the present `Module.__call__`, which tracers replace."""
    return _call(torch.nn.Module.__call__, graph, *args, **kwargs)
