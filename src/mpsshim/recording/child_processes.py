"""One report for a run: a process, its descendants, and others that write the same report file.

A process whose events another may need keeps them in a journal, so nothing has to be handed over at
exit. A process reports at exit unless an ancestor is still running, which will report for it.
"""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path

from mpsshim.base import locks, settings
from mpsshim.recording import events, journal, presence, report_file, run_folder
from mpsshim.recording.events import Event
from mpsshim.recording.journal import Journal

VARIABLE = "MPSSHIM_PARENT"
PRINTED_SUMMARY = "this process printed a summary of its own"


@dataclasses.dataclass
class Run:
    """What a process tells its children, in `MPSSHIM_PARENT`."""

    request: str  # its MPSSHIM_REPORT; a child that is given another starts a run of its own
    report: str | None  # that path, made absolute
    started: float  # a report that is older belongs to an earlier run
    folders: list[str]  # where journals may be, the best first
    lineage: dict[str, str]  # each ancestor's id and which file its stderr is; itself last


class Member:
    """This process's part in a run."""

    def __init__(self, run: Run) -> None:
        self.id = presence.new_id()
        self.run = dataclasses.replace(run, lineage={**run.lineage, self.id: _stderr()})
        self.is_present = False  # a forked process arrives only if it has something to report
        self._journal: Journal | None = None
        self._may_start_journal = True
        self._has_nowhere_to_write = False

    def arrive(self) -> None:
        """Show others that it is running. Unrelated writers of its report can see only a journal."""
        self.is_present = True
        presence.mark(self.id, present=True)
        if self.run.report:
            self._start_journal()

    def save(self, event: Event, new_name: str | None = None) -> None:
        if self._may_start_journal and len(self.run.lineage) > 1:  # an ancestor may want it
            self.arrive()
            self._start_journal()
        if self._journal is not None:
            self._journal.save(event, new_name)

    def clear(self) -> None:
        if self._journal is not None:
            self._journal.clear()

    def has_parent(self) -> bool:
        """Whether an ancestor is running that will report this process's events."""
        return bool(self._reporting_ancestors())

    def shares_stderr(self) -> bool:
        """Whether such an ancestor's summary will appear where this process's would."""
        return _stderr() in (self.run.lineage[a] for a in self._reporting_ancestors())

    def received(self, from_all: bool = False, skip_printed: bool = False) -> list[Event]:
        """The events of this process's descendants, or of all the other processes of the run.

        `skip_printed` leaves out those that one of them has printed a summary of.
        """
        paths = (path for folder in self.run.folders for path in run_folder.journals(Path(folder)))
        others = [j for j in map(journal.read, paths) if j.lineage[-1:] != [self.id]]
        wanted = [j for j in others if from_all or self.id in j.lineage]
        if skip_printed:
            printed = {j.lineage[-1] for j in wanted for e in j.events if e.what == PRINTED_SUMMARY}
            wanted = [j for j in wanted if printed.isdisjoint(j.lineage)]
        return [event for j in wanted for event in j.events]

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """Leave the run. During the block no other process joins its folder or leaves it."""
        if any(map(os.path.exists, self.run.folders)):
            self._start_journal()
        self.is_present = self._may_start_journal = False
        with contextlib.ExitStack() as stack:
            stack.callback(run_folder.sweep)
            if self._journal is not None:
                with contextlib.suppress(OSError):
                    stack.enter_context(run_folder.locked(self._journal.path.parent))
                    stack.callback(run_folder.remove_if_unused, self._journal.path.parent)
                stack.callback(self._journal.remove_if_empty)
            presence.mark(self.id, present=False)
            yield
            self._journal = None

    def _reporting_ancestors(self) -> list[str]:
        if self._has_nowhere_to_write or (self._journal and not self._journal.is_complete):
            return []
        return _running(self.run)

    def _start_journal(self) -> None:
        """Start the journal, once. With nowhere to keep it, the process reports for itself alone."""
        if not self._may_start_journal:
            return
        self._may_start_journal = False
        for folder in map(Path, self.run.folders):
            with contextlib.suppress(OSError), run_folder.locked(folder):
                if not _running(self.run) and not run_folder.is_in_use(folder):
                    self._drop_earlier_runs(folder)
                self._journal = Journal(folder, list(self.run.lineage))
                return
        self._has_nowhere_to_write = True

    def _drop_earlier_runs(self, folder: Path) -> None:
        """In a folder that nobody uses, keep only what was recorded since this run started.

        That is in the journals of processes that were killed, or else in the report.
        """
        paths = run_folder.journals(folder)
        if any(path.stat().st_mtime >= self.run.started for path in paths):
            return
        for path in paths:
            path.unlink()
        report = _shared(self.run.report)
        if earlier := report and report_file.events_since(report, self.run.started):
            reported = Journal(folder, lineage=[])
            for event in earlier:
                reported.save(event)


member: Member | None = None  # this process; None while the shim is off


def join() -> None:
    """Join the run of the process named in the environment, or else start one."""
    _become_member_of(_inherited_run() or new_run()).arrive()


def new_run() -> Run:
    request, report = settings.read("MPSSHIM_REPORT"), settings.path("MPSSHIM_REPORT")
    return Run(
        request, report, _start_time() if report else 0, run_folder.choices(_shared(report)), {}
    )


def _become_member_of(run: Run) -> Member:
    global member
    member = events.mirror = Member(run)
    os.environ[VARIABLE] = json.dumps(dataclasses.asdict(member.run))
    return member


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
    """The other processes of a lineage that have neither left the run nor been killed."""
    return list(filter(presence.is_running, run.lineage))


def _shared(report: str | None) -> str | None:
    """The report's file, unless it is a stream, which no other process could add to."""
    return os.path.realpath(report) if report and not report_file.is_stream(report) else None


def _start_time() -> float:
    """When the program began to import torch, judged by when `logging` was loaded.

    The shim starts seconds later, when a job that was launched with this one may have ended. The
    process's own start can be too early: a shell turns itself into its last command.
    """
    import logging

    now = logging.LogRecord("", 0, "", 0, "", None, None)
    return now.created - now.relativeCreated / 1000


def _stderr() -> str:
    try:
        file = os.fstat(2)
    except OSError:
        return ""
    return f"{file.st_dev}.{file.st_ino}"


locks.after_fork(lambda: member and _become_member_of(member.run))
