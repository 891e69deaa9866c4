"""Give TorchScript and exported programs the remedies that are Python wrappers, which they skip.

They stand on a dispatch key that is on only while a graph runs on MPS, so eager code pays nothing.
"""

import functools
from typing import Any

import torch.fx
from torch import Tensor

from mpsshim.ops.workarounds import Screen
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import compiler, internals, kernels, operands, scripts

_KEY = "TESTING_ONLY_GenericWrapper"  # free, and above autocast and autograd, as a wrapper is


def install(edits: Edits, screens: list[Screen]) -> None:
    internals.require("Python kernels", "backward passes")
    wrappers: dict[str, dict[Function, Function]] = {}
    for screen in screens:  # several functions may stand for one op
        wrappers.setdefault(screen.op, {})[screen.test] = screen.wrapper

    @functools.cache
    def registered_key() -> Any:
        handlers = {op: functools.partial(_handle, list(w.values())) for op, w in wrappers.items()}
        kernels.intercept_all_on_free_key(edits, _KEY, handlers)
        return internals.parse_key(_KEY)

    def call(run: Function, script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_given_mps(args, kwargs):
            return run(script, *args, **kwargs)
        with internals.include_key(registered_key()):
            return run(script, *args, **kwargs)

    def call_graph(inherited: Function, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`Module.__call__` is looked up at each call, because tracers replace it."""
        return call(torch.nn.Module.__call__, graph, *args, **kwargs)

    for kind in scripts.CLASSES:
        edits.wrap(kind, "__call__", call)
    edits.wrap(torch.fx.GraphModule, "__call__", call_graph)


def _is_given_mps(args: operands.Args, kwargs: operands.Kwargs) -> bool:
    found: list[Tensor] = list(operands.tensors((args, kwargs)))
    with internals.without_torch_function():
        return any(t.is_mps and not compiler.is_symbolic(t) for t in found)


def _handle(wrappers: list[Function], native: Function, /, *args: Any, **kwargs: Any) -> Any:
    for wrapper in wrappers:
        native = functools.partial(wrapper, native)
    with internals.without_torch_function():
        return native(*args, **kwargs)
