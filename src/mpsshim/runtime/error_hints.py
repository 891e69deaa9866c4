"""After a fatal error that a setting would have avoided, name the variable to set."""

import atexit
import re
import sys
from typing import Any

from mpsshim.base import mps_errors, settings, versions
from mpsshim.base.stderr import say
from mpsshim.recording import events, float64_work
from mpsshim.runtime import manager, need

_LONGEST_CHAIN = 10  # a chain of causes can be a cycle
_hinted: int | None = None  # the id of the last error that was looked at


def install() -> None:
    """Look at the fatal error as the program exits, and at each error of an interactive shell.

    A script's `sys.excepthook` is left alone, because consoles behave differently once it is set.
    """
    atexit.register(_at_exit)
    if not (versions.mps_available() or versions.is_cuda_build()):
        return
    if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
        watch_ipython(shell)
    elif sys.flags.interactive or hasattr(sys, "ps1"):
        previous = sys.excepthook

        def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
            previous(kind, error, traceback)
            _print_hint(error)

        sys.excepthook = excepthook


def watch_ipython(shell: Any) -> None:
    if _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)


def hint(error: BaseException | None) -> str | None:
    """The line for this error or one that caused it, if any."""
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            break
        for patch in manager.switched_off():
            can_help = patch.target in sys.modules and not need.why_not_needed(patch)
            if can_help and patch.errors and re.search(patch.errors, _text(error)):
                variable = settings.variable_of(patch.name)
                return f"mpsshim: set {variable}=1 to have this handled ({patch.summary})"
        if re.search(mps_errors.AFTER_NARROWING, _text(error)) and _has_narrowed():
            return f"mpsshim: float64 became float32, which can cause this; {settings.EXACT_REMEDY}"
        error = error.__cause__
    return None


def _has_narrowed() -> bool:
    return any(map(float64_work.exact_would_avoid, events.snapshot()))


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _print_hint(error: BaseException | None) -> None:
    global _hinted
    _hinted = id(error)
    if settings.log_level() != "quiet" and (line := hint(error)):
        say(line)


def _after_cell(result: Any) -> None:
    _print_hint(getattr(result, "error_in_exec", None))


def _at_exit() -> None:
    error = getattr(sys, "last_value", None)
    if id(error) != _hinted:
        _print_hint(error)
