"""What happens at exit: the summary and the JSON report, once for a process and its children."""

import atexit
import json
import os
import sys

from mpsshim.base import settings
from mpsshim.base.stderr import say
from mpsshim.recording import child_processes, events
from mpsshim.runtime.report import Report, report

_report_path: str | None = None


def install() -> None:
    global _report_path
    _report_path = settings.path("MPSSHIM_REPORT")  # the program may change its folder later
    child_processes.join()
    atexit.register(_finish)
    events.on_first_event.append(_watch_worker)


def cancel() -> None:
    """For the command line, whose own process has nothing to report."""
    atexit.unregister(_finish)


def _watch_worker() -> None:
    """Finish in a multiprocessing worker too, which leaves without running `atexit`."""
    util = sys.modules.get("multiprocessing.util")
    if util and not child_processes.is_parent():
        util.Finalize(None, _finish, exitpriority=0)


def _finish() -> None:
    if not child_processes.is_parent():
        found = events.snapshot()
        events.clear()
        if found and not (child_processes.send(found) and child_processes.shares_stderr()):
            _summarise(Report(found))
        return
    whole = report()
    child_processes.close()
    _summarise(whole)
    if path := _report_path or settings.path("MPSSHIM_REPORT"):
        _write(whole, path)


def _summarise(report: Report) -> None:
    if report.events and settings.log_level() != "quiet":
        say(report.summary())


def _write(report: Report, path: str) -> None:
    text = json.dumps(report.to_dict(), indent=2) + "\n"
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        say(f"mpsshim: warning: MPSSHIM_REPORT={path} cannot be written: {error.strerror}")
