"""What happens at exit: the summary and the JSON report, once for a process and its children."""

import atexit
import dataclasses
import os
import sys
from collections.abc import Callable
from types import ModuleType

from mpsshim.base import settings
from mpsshim.base.stderr import say
from mpsshim.patching import import_hooks
from mpsshim.recording import child_processes, ending, events, float64_work, messages, report_file
from mpsshim.recording.child_processes import Member
from mpsshim.runtime import error_hints, intent, notebook, summary
from mpsshim.runtime.report import Report, report

_MULTIPROCESSING = "multiprocessing.util"


def install() -> None:
    child_processes.join()
    # Exit handlers run in reverse order: if multiprocessing has one already, it follows ours.
    atexit.register(_at_exit, os.getpid() if _MULTIPROCESSING in sys.modules else None)
    import_hooks.watch(_MULTIPROCESSING, _watch_workers)


def cancel() -> None:
    """Leave the run without a word, as the command line's own process does."""
    if member := child_processes.member:
        with member.leaving():
            pass


def _at_exit(waits_for_workers: int | None) -> None:
    if waits_for_workers == os.getpid() and not sys.modules[_MULTIPROCESSING].is_exiting():
        _after_workers(_finish)
    else:
        _finish()


def _watch_workers(util: ModuleType) -> None:
    """Finish in a forked multiprocessing worker too, which leaves without running `atexit`."""
    util.register_after_fork(util, lambda _: _after_workers(_finish_worker))


def _after_workers(action: Callable[[], None]) -> None:
    """Act once multiprocessing has joined or ended its workers, as a negative priority means."""
    sys.modules[_MULTIPROCESSING].Finalize(None, action, exitpriority=-1)


def _finish_worker() -> None:
    """Finish, unless the parent reports: the worker's threads may still be recording."""
    error = ending.fatal_error()
    error_hints.print_hint(error)  # its parent may only log the error
    member = child_processes.member
    if member is not None and not member.shares_stderr():
        _finish()
    else:
        ending.record(error)
        events.update_mirror()


def _finish() -> None:
    member = child_processes.member
    if member is None or not member.is_present:
        return
    if not notebook.is_watched():
        ending.record(ending.fatal_error())
    events.update_mirror()
    if notebook.is_watched():
        notebook.show_what_is_new(is_last=True)
    with member.leaving():
        own = report()
        is_shown_elsewhere = member.shares_stderr() or notebook.is_watched()
        text = None if is_shown_elsewhere else _exit_summary(own)
        has_parent = member.has_parent()
        if text and has_parent:
            events.record("mpsshim", "note", child_processes.PRINTED_SUMMARY)
        if not has_parent:
            _write(member, events.snapshot() + events.notes())
    if not (has_parent or member.run.report) and settings.path("MPSSHIM_REPORT"):
        _write_where_asked_later(own)
    if text:
        say(text)


def _exit_summary(own: Report) -> str | None:
    """The text to print, if any. A program that died is not told that it left the GPU unused."""
    if settings.log_level() == "quiet":
        return None
    by_name = intent.is_by_name() and "stopped" not in map(messages.name_of, own.entries)
    return summary.if_worth_saying(own.entries, by_name=by_name, is_over=True)


def _write_where_asked_later(own: Report) -> None:
    """Join the writers of a report that the program itself named in `MPSSHIM_REPORT`, and write."""
    member = Member(child_processes.new_run())
    member.arrive()
    for event in own.entries:
        member.save(event)
    with member.leaving():
        _write(member, [dataclasses.replace(event) for event in own.entries])


def _write(member: Member, own: list[events.Event]) -> None:
    if (path := member.run.report) is None:
        return
    found = own + member.received(from_all=True)
    found = [event for event in found if event.what != float64_work.GPU_IDLE]  # judged afresh
    whole = Report(found + float64_work.verdict(found))
    try:
        report_file.write(path, whole.to_dict())
    except OSError as error:
        say(f"mpsshim: warning: MPSSHIM_REPORT={path} cannot be written: {error.strerror}")
