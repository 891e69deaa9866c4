"""The one wrapper on autograd's engine. Patches register what they need round a backward pass."""

import contextlib
import functools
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
_after_pass: list[Callable[[Any], None]] = []
_seed_adjusters: dict[str, Callable[[Sequence[Any], Seeds], Seeds]] = {}


class DeviceWatch:
    """Is shown the outputs of each pass, unless its loss is plainly where the last one was."""

    def __init__(self, show: Callable[[Sequence[Any]], None]) -> None:
        self.show = show
        self.was_on_gpu: bool | None = None


_device_watches: list[DeviceWatch] = []


def watch_device(edits: Edits, watch: DeviceWatch) -> None:
    install(edits)
    _add(edits, _device_watches, watch)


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
    _add(edits, _after_pass, action)


def adjust_seeds(edits: Edits, adjust: Callable[[Sequence[Any], Seeds], Seeds]) -> None:
    """Replace each pass's first gradients by `adjust(outputs, seeds)`."""
    install(edits)
    edits.put(_seed_adjusters, edits.name, adjust)


def _add(edits: Edits, entries: list[Any], entry: object) -> None:
    """Every pass reads these, and a list, unlike a dict, need not be copied for that."""
    entries.append(entry)
    edits.on_undo(lambda: entries.remove(entry))


@shared
def install(edits: Edits) -> None:
    internals.require("backward passes")
    first_use.deferred(edits).wrap(*internals.BACKWARD_ENGINE, _run)


def _run(run: Function, outputs: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    """After the outputs come the seeds, `keep_graph` and `create_graph`."""
    if before_next_pass:
        before_next_pass.pop()()
    if args[2] if len(args) > 2 else kwargs.get("create_graph"):
        for action in list(_before_create_graph.values()):
            action()
    if _seed_adjusters and args:
        for adjust in list(_seed_adjusters.values()):
            args = (adjust(outputs, args[0]), *args[1:])
    loss = outputs[0] if outputs else None
    if type(loss) is Tensor:
        for watch in _device_watches:
            if has_torch_function_unary(loss) or loss.is_mps is not watch.was_on_gpu:
                watch.show(outputs)
    if _contexts:
        run = functools.partial(_in_contexts, run)
    result = run(outputs, *args, **kwargs)
    for after in _after_pass:
        after(loss)
    return result


def _in_contexts(run: Function, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for make in list(_contexts.values()):
            stack.enter_context(make())
        return run(*args, **kwargs)
