"""Keep warnings pointing at the caller's line when a wrapper's frame lies in between."""

import importlib
import os
import sys
import threading
import warnings
from types import FrameType, ModuleType
from typing import Any

from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.patching.shared_edits import shared
from mpsshim.recording import callsites

_SHOW_ALL = [("always", None, Warning, None, 0)]
_thread = threading.local()


class _WarningsModule(ModuleType):
    """Python filters a warning by the module of the top frame, which may be ours. So a warning that
    is raised there, or in a function of torch's that we wrap, passes the filters unseen. `_show`
    then raises it again at the caller's line. The user's own list of filters is never changed."""

    @property
    def filters(self) -> Any:
        _thread.is_unfiltered = _may_blame_us(sys._getframe().f_back)
        return _SHOW_ALL if _thread.is_unfiltered else vars(self)["filters"]

    @filters.setter
    def filters(self, value: Any) -> None:
        vars(self)["filters"] = value

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle and dill know modules by their exact type."""
        return importlib.import_module, (self.__name__,)


@shared
def install(edits: Edits) -> None:
    edits.stays = True  # the wrapper and the class work only together
    if hasattr(warnings, "_showwarnmsg") and type(warnings) is ModuleType:
        edits.wrap(warnings, "_showwarnmsg", _show)
        edits.on_undo(lambda: setattr(warnings, "__class__", ModuleType))
        warnings.__class__ = _WarningsModule
    edits.when_imported("torch._dynamo", lambda dynamo: _hide_from(dynamo.trace_rules))


def warn_at(frame: FrameType | None, message: Warning | str, category: type[Warning]) -> None:
    """Warn as if the code of this frame had."""
    if frame is None:
        warnings.warn_explicit(message, category, *callsites.UNKNOWN)
        return
    names = frame.f_globals
    registry = names.setdefault("__warningregistry__", {})
    module = names.get("__name__", "<string>")
    warnings.warn_explicit(
        message, category, frame.f_code.co_filename, frame.f_lineno, module, registry
    )


def _may_blame_us(frame: FrameType | None) -> bool:
    if frame is None or frame.f_code.co_filename == __file__:
        return False
    if str(frame.f_globals.get("__name__")).startswith("torch."):
        frame = frame.f_back  # it may pass a `stacklevel`
    return frame is not None and callsites.is_ours(frame.f_code.co_filename)


def _show(show: Function, /, message: warnings.WarningMessage) -> Any:
    if not getattr(_thread, "is_unfiltered", False):
        return show(message)
    _thread.is_unfiltered = False
    frame: FrameType | None = sys._getframe(1)
    place = (message.filename, message.lineno)
    while frame is not None and (frame.f_code.co_filename, frame.f_lineno) != place:
        frame = frame.f_back
    if frame is None:  # it was given a place of its own, as torch does for TorchScript
        return warnings.warn_explicit(message.message, message.category, *place)
    while frame.f_back is not None and callsites.is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return warn_at(frame, message.message, message.category)


def _hide_from(trace_rules: Any) -> None:
    """`torch.compile` must run our frames, not compile them. A stand-in is part of the model."""
    names = (name for name in os.listdir(callsites.PACKAGE) if name != "stand_ins")
    if new := {callsites.PACKAGE + name for name in names}.difference(trace_rules.SKIP_DIRS):
        trace_rules.SKIP_DIRS.extend(sorted(new))
        trace_rules._recompile_re()
