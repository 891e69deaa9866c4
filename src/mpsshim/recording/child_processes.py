"""One report for a run: a process, its descendants, and others that write the same report file.

Every process keeps a journal in the run's folder, so nothing has to be handed over at exit. A
process reports at exit unless an ancestor is still running, which will report for it.
"""

import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path

from mpsshim.base import settings
from mpsshim.recording import events, journal, report_file, run_folder
from mpsshim.recording.events import Event
from mpsshim.recording.journal import Journal
from mpsshim.recording.run_folder import RunFolder

VARIABLE = "MPSSHIM_PARENT"
TOLD = "this process printed a summary of its own"


@dataclasses.dataclass
class Run:
    """What a process tells its children, in `MPSSHIM_PARENT`."""

    request: str  # its MPSSHIM_REPORT; a child that is given another starts a run of its own
    report: str | None  # that path, made absolute
    started: float  # a report that is older belongs to an earlier run
    folder: str | None
    lineage: dict[str, str]  # each ancestor's id and which file its stderr is; itself last


class Member:
    """This process's part in a run."""

    def __init__(self, run: Run) -> None:
        self.id = os.urandom(8).hex()
        self.run = dataclasses.replace(run, lineage={**run.lineage, self.id: _stderr()})
        self.has_entered = False
        self._folder = RunFolder(Path(run.folder)) if run.folder else None
        self._journal: Journal | None = None

    def enter(self) -> None:
        """Start a journal. With nowhere to keep one, the process reports for itself alone."""
        self.has_entered = True
        for folder in self._possible_folders():
            with contextlib.suppress(OSError), folder.locked():
                if not _running(self.run) and not folder.is_in_use():
                    self._prepare(folder)
                self._journal = Journal(folder.journal_of(self.id), list(self.run.lineage))
                self._folder, self.run.folder = folder, str(folder.path)
                return
        self._folder = self.run.folder = None

    def save(self, event: Event, new_name: str | None = None) -> None:
        if not self.has_entered:  # a forked process enters only if it has something to report
            self.enter()
        if self._journal is not None:
            self._journal.save(event, new_name)

    def clear(self) -> None:
        if self._journal is not None:
            self._journal.clear()

    def close(self) -> None:
        if self._journal is not None:
            self._journal.close()

    def has_parent(self) -> bool:
        """Whether an ancestor is running that will report this process's events."""
        return bool(self._reporting_ancestors())

    def shares_stderr(self) -> bool:
        """Whether such an ancestor's summary will appear where this process's would."""
        return _stderr() in (self.run.lineage[a] for a in self._reporting_ancestors())

    def received(self, from_all: bool = False, untold_only: bool = False) -> list[Event]:
        """The events of this process's descendants, or of all the other processes of the run.

        `untold_only` leaves out those that one of them has printed a summary of.
        """
        if self._folder is None:
            return []
        others = (p for p in self._folder.journals() if p != self._folder.journal_of(self.id))
        journals = [j for j in map(journal.read, others) if from_all or self.id in j.lineage]
        if untold_only:
            tellers = {j.lineage[-1] for j in journals if any(e.what == TOLD for e in j.events)}
            journals = [j for j in journals if tellers.isdisjoint(j.lineage)]
        return [event for j in journals for event in j.events]

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """Leave the run after the block, during which no other process joins it or leaves it."""
        with contextlib.ExitStack() as stack:
            if self._folder is not None and self._journal is not None:
                stack.callback(run_folder.sweep)
                with contextlib.suppress(OSError):
                    stack.enter_context(self._folder.locked())
                    stack.callback(self._folder.remove_if_unused)
                stack.callback(self._end_journal, self._journal)
            yield

    def _end_journal(self, own: Journal) -> None:
        self._journal = None
        own.close()
        if own.is_empty:
            with contextlib.suppress(OSError):
                own.path.unlink()

    def _reporting_ancestors(self) -> list[str]:
        if self._journal is None or not self._journal.is_complete:
            return []
        return [member for member in _running(self.run) if member != self.id]

    def _possible_folders(self) -> Iterator[RunFolder]:
        known = [self._folder] if self._folder else []
        if report := self._shared_report():
            known.append(run_folder.beside(report))
        return itertools.chain(known, run_folder.private(self.id))

    def _shared_report(self) -> str | None:
        report = self.run.report
        return os.path.realpath(report) if report and not report_file.is_stream(report) else None

    def _prepare(self, folder: RunFolder) -> None:
        """In a folder that nobody uses, keep only what was recorded since this run started.

        That is in the journals of processes that were killed, or else in the report.
        """
        if any(path.stat().st_mtime >= self.run.started for path in folder.journals()):
            return
        for path in folder.journals():
            path.unlink()
        report = self._shared_report()
        if earlier := report and report_file.events_since(report, self.run.started):
            with contextlib.closing(Journal(folder.journal_of("reported"), [])) as reported:
                for event in earlier:
                    reported.save(event)


_member: Member | None = None


def join() -> None:
    """Join the run of the process named in the environment, or else start one."""
    global _member
    _member = events.mirror = Member(_inherited_run() or new_run())
    _member.enter()
    _tell_children(_member.run)


def member() -> Member | None:
    return _member


def received(untold_only: bool = False) -> list[Event]:
    """The events of this process's descendants so far."""
    return _member.received(untold_only=untold_only) if _member else []


def new_run() -> Run:
    report = settings.path("MPSSHIM_REPORT")
    return Run(settings.read("MPSSHIM_REPORT"), report, _start_time() if report else 0, None, {})


def _inherited_run() -> Run | None:
    own = new_run()
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        run = Run(**json.loads(os.environ.get(VARIABLE, "")))
        if run.request == own.request and _running(run):
            return run
        if run.report and run.report == own.report:  # this process has outlived its ancestors
            return dataclasses.replace(own, started=float(run.started))
    return None


def _running(run: Run) -> list[str]:
    """Those of a lineage that have neither left the run nor been killed."""
    if run.folder is None:
        return []
    folder = RunFolder(Path(run.folder))
    return [member for member in run.lineage if journal.is_held(folder.journal_of(member))]


def _start_time() -> float:
    """When `logging` was loaded, which is among the first things that importing torch does.

    The shim starts seconds later, when a job that was launched with this one may have ended. The
    process's own start can be too early: a shell turns itself into its last command.
    """
    import logging

    now = logging.LogRecord("", 0, "", 0, "", None, None)
    return now.created - now.relativeCreated / 1000


def _tell_children(run: Run) -> None:
    os.environ[VARIABLE] = json.dumps(dataclasses.asdict(run))


def _stderr() -> str:
    try:
        file = os.fstat(2)
    except OSError:
        return ""
    return f"{file.st_dev}.{file.st_ino}"


def _after_fork() -> None:
    """The journal is the parent's; a forked child becomes a member in its own right."""
    global _member
    if _member is not None:
        _member.close()
        _member = events.mirror = Member(_member.run)
        _tell_children(_member.run)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
