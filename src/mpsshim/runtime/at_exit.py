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
from mpsshim.recording import child_processes, events, float64_work, report_file
from mpsshim.recording.child_processes import Member
from mpsshim.runtime import intent, notebook, summary
from mpsshim.runtime.report import Report, report

_MULTIPROCESSING = "multiprocessing.util"
_finished_in: int | None = None  # the process, since a fork copies this


def install() -> None:
    child_processes.join()
    # Exit handlers run in reverse order: if multiprocessing has one already, it follows ours.
    atexit.register(_at_exit, os.getpid() if _MULTIPROCESSING in sys.modules else None)
    import_hooks.watch(_MULTIPROCESSING, _watch_workers)


def cancel() -> None:
    """For the command line, whose own process has nothing to report."""
    if member := _take_member():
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
    """A finalizer of negative priority runs when multiprocessing has joined or ended its workers."""
    sys.modules[_MULTIPROCESSING].Finalize(None, action, exitpriority=-1)


def _finish_worker() -> None:
    """Its threads may still be recording, so a worker stays in the run if its parent reports."""
    events.update_mirror()
    member = child_processes.member()
    if member is not None and not member.shares_stderr():
        _finish()


def _take_member() -> Member | None:
    """This process's membership, the first time that it is asked for."""
    global _finished_in
    if _finished_in == os.getpid():
        return None
    _finished_in = os.getpid()
    return child_processes.member()


def _finish() -> None:
    member = _take_member()
    if member is None or not member.has_entered:
        return
    events.update_mirror()
    if notebook.is_watched():
        notebook.show_what_is_new(is_last=True)
    with member.leaving():
        own = report()
        is_shown_elsewhere = member.shares_stderr() or notebook.is_watched()
        text = None if is_shown_elsewhere else _last_words(own)
        has_parent = member.has_parent()
        if text and has_parent:
            events.record("mpsshim", "note", child_processes.TOLD)
        if not has_parent:
            _write(member, events.snapshot())
    if not (has_parent or member.run.report) and settings.path("MPSSHIM_REPORT"):
        _write_where_asked_later(own)
    if text:
        say(text)


def _last_words(own: Report) -> str | None:
    """A program that died of an error may not have come to its use of the GPU."""
    if settings.log_level() == "quiet":
        return None
    has_died = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    by_name = intent.is_by_name() and not has_died
    return summary.if_worth_saying(own.entries, by_name=by_name, is_over=True)


def _write_where_asked_later(own: Report) -> None:
    """The program set `MPSSHIM_REPORT` itself, so it joins that report's writers only now."""
    member = Member(child_processes.new_run())
    member.enter()
    for event in own.events:
        member.save(event)
    with member.leaving():
        _write(member, [dataclasses.replace(event) for event in own.events])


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
