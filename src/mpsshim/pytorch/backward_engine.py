"""The one wrapper on autograd's engine. Patches register what they need round a backward pass."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.overrides import has_torch_function_unary

from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.patching.shared_edits import shared
from mpsshim.pytorch import first_use, internals

Seeds = tuple[Tensor | None, ...]  # the gradients that a pass starts from
MakeContext = Callable[[], AbstractContextManager[object]]

before_next_pass: set[Callable[[], None]] = set()  # it is called once
_contexts: dict[str, MakeContext] = {}
_before_create_graph: dict[str, Callable[[], None]] = {}
_after_pass: dict[str, Callable[[Any], None]] = {}
_seed_adjusters: dict[str, Callable[[Sequence[Any], Seeds], Seeds]] = {}


class DeviceWatch:
    """Is shown the outputs of each pass, unless its loss is plainly where the last one was."""

    def __init__(self, show: Callable[[Sequence[Any]], None]) -> None:
        self.show = show
        self.was_on_gpu: bool | None = None


_device_watches: dict[str, DeviceWatch] = {}


def watch_device(edits: Edits, watch: DeviceWatch) -> None:
    install(edits)
    edits.put(_device_watches, edits.name, watch)


def run_inside(edits: Edits, make_context: MakeContext) -> None:
    """Run each pass inside `make_context()`, whose torch state autograd's threads inherit."""
    install(edits)
    edits.put(_contexts, edits.name, make_context)


def before_create_graph(edits: Edits, action: Callable[[], None]) -> None:
    """Act before each pass whose result will be differentiated again."""
    install(edits)
    edits.put(_before_create_graph, edits.name, action)


def after_each_pass(edits: Edits, action: Callable[[Any], None]) -> None:
    """Call `action(first_output)` when a pass has ended without an error."""
    install(edits)
    edits.put(_after_pass, edits.name, action)


def adjust_seeds(edits: Edits, adjust: Callable[[Sequence[Any], Seeds], Seeds]) -> None:
    """Replace each pass's first gradients by `adjust(outputs, seeds)`."""
    install(edits)
    edits.put(_seed_adjusters, edits.name, adjust)


@shared
def install(edits: Edits) -> None:
    internals.require("backward passes")
    first_use.deferred(edits).wrap(*internals.BACKWARD_ENGINE, _run)


def _run(run: Function, outputs: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    """After the outputs come the seeds, `keep_graph` and `create_graph`."""
    if before_next_pass:
        before_next_pass.pop()()
    if _before_create_graph and (args[2] if len(args) > 2 else kwargs.get("create_graph")):
        for action in list(_before_create_graph.values()):
            action()
    if _seed_adjusters and args:
        for adjust in list(_seed_adjusters.values()):
            args = (adjust(outputs, args[0]), *args[1:])
    if outputs and type(loss := outputs[0]) is Tensor:
        for watch in (*_device_watches.values(),):
            if has_torch_function_unary(loss) or loss.is_mps is not watch.was_on_gpu:
                watch.show(outputs)
    if _contexts:
        with contextlib.ExitStack() as stack:
            for make in (*_contexts.values(),):
                stack.enter_context(make())
            result = run(outputs, *args, **kwargs)
    else:
        result = run(outputs, *args, **kwargs)
    for after in (*_after_pass.values(),):
        after(outputs[0] if outputs else None)
    return result
