"""Whether the program was stopped by an error, for the summary and the hints."""

import dis
import sys
import threading
import traceback

from mpsshim.recording import callsites, events
from mpsshim.recording.events import Event

_last_exit: list[SystemExit] = []


def note_exit(request: SystemExit) -> None:
    """Keep what `sys.exit` raised. Python tells no exit handler, and Hydra ends so after an error."""
    if threading.current_thread() is threading.main_thread():
        _last_exit[:] = [] if request.code in (None, 0) else [request]


def fatal_error() -> BaseException | None:
    """At exit, the error that ended the program. At a prompt none does."""
    if hasattr(sys, "ps1"):
        return None
    exits = (request for request in _last_exit if not _was_caught(request))
    return getattr(sys, "last_value", None) or next(exits, None)


def _was_caught(request: SystemExit) -> bool:
    """Whether the last frame that it reached went on and returned. A worker's start-up always does."""
    if request.__traceback__ is None:
        return True
    frame = request.__traceback__.tb_frame
    last_step = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    is_start_up = str(frame.f_globals.get("__name__")).startswith("multiprocessing.")
    return last_step.startswith(("RETURN", "YIELD")) and not is_start_up


def record_failed_worker(status: int) -> None:
    what = f"a worker process ended with the status {status}"
    events.record("mpsshim", "note", what, message="stopped")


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
    if isinstance(error, SystemExit) and error.__context__:
        error = error.__context__
    lines = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    own = [(file, line) for file, line in lines if callsites.is_users(file)]
    return f"{type(error).__name__} was raised", (own or lines or [callsites.UNKNOWN])[-1]
