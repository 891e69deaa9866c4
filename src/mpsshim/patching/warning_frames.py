"""Keep warnings pointing at the caller's line when a wrapper's frame lies in between."""

import sys
import warnings
from types import FrameType
from typing import Any

from mpsshim.patching.edits import Edits
from mpsshim.patching.shared_edits import shared
from mpsshim.recording import callsites


@shared
def install(edits: Edits) -> None:
    """Python attributes a warning from C to the top frame, which may be ours; re-issue those."""
    edits.wrap_if_present(warnings, "_showwarnmsg", _show)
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


def _show(show: Any, /, message: Any) -> Any:
    if not callsites.is_ours(message.filename):
        return show(message)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != message.filename:
        frame = frame.f_back
    if frame is not None:  # "once a line" is to count the caller's lines, not ours
        frame.f_globals.get("__warningregistry__", {}).clear()
    while frame is not None and callsites.is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return show(message)
    warn_at(frame, message.message, message.category)


def _hide_from(trace_rules: Any) -> None:
    """`torch.compile` must run our frames, not compile them."""
    if callsites.PACKAGE not in trace_rules.SKIP_DIRS:
        trace_rules.SKIP_DIRS.append(callsites.PACKAGE)
        trace_rules._recompile_re()
