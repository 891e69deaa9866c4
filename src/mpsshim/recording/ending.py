"""Whether the program was stopped by an error, for the summary and the hints."""

import sys
import threading
import traceback

from mpsshim.recording import callsites, events
from mpsshim.recording.events import Event

_handled: list[BaseException] = []


def note_exit(status: object) -> None:
    """Note a `sys.exit` that answers an error. Hydra prints the error itself, and ends in that way."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and status not in (None, 0) and (error := sys.exc_info()[1]):
        _handled[:] = [error]


def fatal_error() -> BaseException | None:
    """At exit, the error that ended the program. At a prompt none does."""
    if hasattr(sys, "ps1"):
        return None
    return getattr(sys, "last_value", None) or next(iter(_handled), None)


def record(error: BaseException | None) -> None:
    if error is not None:
        what, site = _describe(error)
        events.record("mpsshim", "note", what, message="stopped", sites=(site, site))


def note_of(error: BaseException | None) -> list[Event]:
    """The same note for one cell of a notebook, which goes on after it."""
    if error is None:
        return []
    what, (file, line) = _describe(error)
    site = f"{file}:{line}"
    return [Event("mpsshim", "note", what, None, site, site, count=1, message="stopped")]


def _describe(error: BaseException) -> tuple[str, callsites.Site]:
    """What happened, and the last of the user's lines that the error passed through."""
    lines = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    own = [(file, line) for file, line in lines if callsites.is_users(file)]
    return f"{type(error).__name__} was raised", (own or lines or [callsites.UNKNOWN])[-1]
