"""What happens at exit: the summary and the JSON report, once for a family of processes."""

import atexit
import json
import os
import sys

from _mpsshim_boot import say

from . import events, family, reporting, settings

_report_path: str | None = None


def install() -> None:
    global _report_path
    _report_path = settings.path("MPSSHIM_REPORT")  # the program may change its folder later
    family.join()
    atexit.register(_finish)
    events.on_first_event.append(_watch_worker)


def cancel() -> None:
    """For the command line, whose own process has nothing to report."""
    atexit.unregister(_finish)


def _watch_worker() -> None:
    """A multiprocessing worker leaves without running `atexit`."""
    util = sys.modules.get("multiprocessing.util")
    if util and not family.is_head():
        util.Finalize(None, _finish, exitpriority=0)


def _finish() -> None:
    if not family.is_head():
        found = events.snapshot()
        events.clear()
        if found and not (family.send(found) and family.shares_stderr()):
            _summarise(reporting.Report(found))
        return
    report = reporting.report()
    family.close()
    _summarise(report)
    if path := _report_path or settings.path("MPSSHIM_REPORT"):
        _write(report, path)


def _summarise(report: reporting.Report) -> None:
    if report.events and settings.log_level() != "quiet":
        say(report.summary())


def _write(report: reporting.Report, path: str) -> None:
    text = json.dumps(report.to_dict(), indent=2) + "\n"
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        say(f"mpsshim: warning: MPSSHIM_REPORT={path} cannot be written: {error.strerror}")
