"""After a fatal error that a switched-off patch would have handled, name the variable to set."""

import atexit
import re
import sys
from collections.abc import Callable
from typing import Any

from _mpsshim_boot import say

from . import environment, settings
from .registry import Patch

_switched_off: Callable[[], list[Patch]] = list
_hinted: int | None = None  # the id of the last error that was looked at


def install(switched_off: Callable[[], list[Patch]]) -> None:
    """Chain to `sys.excepthook`, and watch the IPython shell if there is one."""
    global _switched_off
    if _switched_off is switched_off:
        return
    _switched_off = switched_off
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        previous(kind, error, traceback)
        _print_hint(error)

    if environment.mps_available() or _has_cuda():
        sys.excepthook = excepthook
        atexit.register(_at_exit, excepthook)
        if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
            watch_ipython(shell)


def watch_ipython(shell: Any) -> None:
    if _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)


def hint(error: BaseException | None) -> str | None:
    """The line for this error or one that caused it, if any."""
    for _ in range(10):  # a chain of causes can be a cycle
        if error is None:
            break
        for patch in _switched_off():
            if patch.errors and _can_help(patch) and re.search(patch.errors, _text(error)):
                variable = settings.variable_of(patch.name)
                return f"mpsshim: set {variable}=1 to have this handled ({patch.summary})"
        error = error.__cause__
    return None


def _can_help(patch: Patch) -> bool:
    if patch.name == "device_align":  # the one patch that serves CUDA too
        return True
    return (
        environment.mps_available()
        and patch.target in sys.modules
        and environment.matches(environment.version_of(patch.package), patch.versions)
    )


def _has_cuda() -> bool:
    """By the build: asking for a device would initialise CUDA, which forks do not survive."""
    return bool(getattr(sys.modules.get("torch.version"), "cuda", None))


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


def _at_exit(ours: object) -> None:
    """The program may have replaced our hook without chaining to it."""
    error = getattr(sys, "last_value", None)
    if sys.excepthook is not ours and id(error) != _hinted:
        _print_hint(error)
