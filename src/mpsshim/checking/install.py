"""Have a patch see every op: in this thread, in those started later, and in their backward."""

import functools
import threading
import warnings
from typing import Any

from torch import Tensor

from mpsshim.checking import higher_order, rerun
from mpsshim.checking.mode import Handler, Watcher
from mpsshim.ops import forced
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.patching.shared_edits import shared
from mpsshim.pytorch import compiler, internals

_watcher: Watcher


def watch(edits: Edits, handler: Handler) -> None:
    internals.require("dispatch modes", "the precision check", "Python kernels")
    _enter(edits)
    edits.on_undo(functools.partial(_watcher.set_handler, edits.rank, None))
    _watcher.set_handler(edits.rank, handler)
    forced.install(edits)  # the settings that a finding gives must work with this patch alone


@shared
def _enter(edits: Edits) -> None:
    global _watcher
    edits.stays = True  # the mode stays on in a pause, and passes every op through
    compiler.never_compile(Watcher.__torch_dispatch__)
    _watcher = Watcher()
    _watcher.__enter__()  # type: ignore[no-untyped-call]
    edits.on_undo(functools.partial(_leave, _watcher))
    edits.wrap(threading.Thread, "_bootstrap_inner", _watcher.run)
    edits.set(Tensor, "__new__", staticmethod(_new_tensor))
    edits.wrap(Tensor, "as_subclass", _outside_the_mode)
    higher_order.install(_watcher, edits)
    edits.wrap_if_present(warnings, "_showwarnmsg", rerun.show_unless_rerunning)


@functools.wraps(Tensor.__new__, assigned=())  # the compiler compares its signature with its own
def _new_tensor(cls: type[Tensor], /, *args: Any, **kwargs: Any) -> Any:
    if cls is Tensor:
        return internals.TensorBase.__new__(cls, *args, **kwargs)
    return _outside_the_mode(internals.TensorBase.__new__, cls, *args, **kwargs)


def _outside_the_mode(make: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Make a tensor of a subclass. Under a mode, torch cannot give the result that class."""
    if internals.current_mode() is not _watcher:
        return make(*args, **kwargs)
    internals.pop_mode(None)
    try:
        return make(*args, **kwargs)
    finally:
        internals.push_mode(_watcher)


def _leave(watcher: Watcher) -> None:
    """Take the mode off this thread. Others keep it, with no handler left."""
    if internals.current_mode() is watcher:
        watcher.__exit__(None, None, None)
