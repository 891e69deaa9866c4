"""What the pytest plugin prints at the end: how many tests used `mps`, and which lines need mending.

PYTEST_DONT_REWRITE, or pytest warns that a part of a plugin's package was imported before it.
"""

import dataclasses
import dis
import os
import re
import sys
import traceback
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

_PASSES_CALLS_ON = re.compile(r"(^|/)(torch|mpsshim|mpsshim_simulator|_pytest|pluggy)/|^<")
_FROM_MPS = re.compile(r"\bMPS|\bmps\b|Undefined type (Complex)?Double")
_NONE_USED = (
    "WARNING: no test used mps, so this run says nothing about it. --mps-device=default puts an "
    "ordinary suite there, and --mps-device=cuda one that asks for CUDA."
)


class _Refusal(NamedTuple):
    cause: str
    file: str
    line: int
    is_in_a_test: bool


class Closing:
    """Collects the lines that the shim changed and, without it, those at which MPS refused."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.refusals: set[_Refusal] = set()
        self.used_mps: dict[str, bool] = {}  # for each test that ran
        self.sent: list[dict[str, Any]] = []  # by workers that cannot report to this process
        self._test_files: set[Path] = set()
        self._work_before: int | None = None

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module) and not isinstance(collector, pytest.Package):
            self._test_files.add(collector.path)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._work_before = _work_on_device()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        report = (yield).get_result()
        was_refused = self._note_refusal(call)
        was_tried = call.when == "call" and (hasattr(report, "wasxfail") or not report.skipped)
        if was_tried or (call.when == "setup" and report.failed):
            did_use = was_refused or _work_on_device() != self._work_before
            self.used_mps[report.nodeid] = did_use or self.used_mps.get(report.nodeid, False)

    def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
        if call.when == "collect":
            self._note_refusal(call)

    def _note_refusal(self, call: pytest.CallInfo[Any]) -> bool:
        """Note the last line outside torch, in the error or in one that led to it.

        Returns whether it was torch that refused, and not a check of the library's own.
        """
        for error in reversed(_chain(call.excinfo.value if call.excinfo else None)):
            cause = (str(error).strip().splitlines() or [""])[0]
            if isinstance(error, (TypeError, RuntimeError, ValueError)) and _FROM_MPS.search(cause):
                for frame in reversed(traceback.extract_tb(error.__traceback__)):
                    if not _PASSES_CALLS_ON.search(file := self._relative(frame.filename)):
                        path = Path(frame.filename)
                        is_in_a_test = path in self._test_files or path.name == "conftest.py"
                        self.refusals.add(
                            _Refusal(cause[:150], file, frame.lineno or 0, is_in_a_test)
                        )
                        return not _is_own_raise(error)
        return False

    def pytest_sessionfinish(self) -> None:
        if hasattr(self.config, "workeroutput"):
            refusals = list(map(tuple, self.refusals))
            self.config.workeroutput["mpsshim"] = (refusals, self.used_mps, _unreported_events())

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        refusals, tests, events = getattr(node, "workeroutput", {}).pop("mpsshim", ((), {}, ()))
        self.refusals.update(_Refusal(*fields) for fields in refusals)
        self.used_mps.update(tests)
        self.sent += events

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        device = "MPS" if sys.platform == "darwin" else "a simulated MPS device"
        terminalreporter.section(f"mpsshim: lines that need it on {device}")
        lines = [*self._refused_lines(), *sorted(self._changes())]
        used, is_counted = sum(self.used_mps.values()), _work_on_device() is not None
        for line in lines or (["none"] if used or not is_counted else []):
            terminalreporter.write_line(line)
        if not is_counted:
            terminalreporter.write_line("Only the simulator can count the tests that used mps.")
            return
        terminalreporter.write_line(f"{used} of {len(self.used_mps)} tests used mps.")
        if not used:
            terminalreporter.write_line(_NONE_USED, yellow=True, bold=True)

    def _refused_lines(self) -> Iterator[str]:
        """The library's lines under each cause, the commonest first; then the tests', folded."""
        causes: dict[tuple[bool, str], list[_Refusal]] = {}
        for refusal in sorted(self.refusals, key=lambda refusal: refusal[1:3]):
            without_sizes = re.sub(r"\b\d+\b", "", refusal.cause)
            causes.setdefault((refusal.is_in_a_test, without_sizes), []).append(refusal)
        for group in sorted(
            causes.values(), key=lambda g: (g[0].is_in_a_test, -len(g), g[0].cause)
        ):
            first, *others = dict.fromkeys(f"{refusal.file}:{refusal.line}" for refusal in group)
            if group[0].is_in_a_test:
                more = f" and {len(others)} more" if others else ""
                yield f"in test files, {first}{more}: fails: {group[0].cause}"
            else:
                yield f"{first}: fails: {group[0].cause}"
                yield from (f"  also {place}" for place in others)

    def _changes(self) -> list[str]:
        """A line for each place and cause, with the totals of all its callers and all workers."""
        if not self.sent and "mpsshim" not in sys.modules:
            return []
        from mpsshim import report
        from mpsshim.recording.events import Event
        from mpsshim.recording.formatting import describe

        totals: dict[tuple[str, str], Event] = {}
        for event in [*report().events, *(Event(**fields) for fields in self.sent)]:
            if (total := totals.setdefault((event.site, event.what), event)) is not event:
                total.add(event)
        return [describe(event) for event in totals.values() if event.message != "cuda"]

    def _relative(self, path: object) -> str:
        inside = str(path).removeprefix(f"{self.config.rootpath}{os.sep}")
        return inside.rpartition(f"site-packages{os.sep}")[2]


def _work_on_device() -> int | None:
    """How many kernels and copies the simulated device has made; None for a real one."""
    simulator = sys.modules.get("mpsshim_simulator")
    if simulator is None or not simulator.is_running():
        return None
    counts = simulator.counts()
    return int(counts["kernels"] + counts["transfers"])


def _is_own_raise(error: BaseException) -> bool:
    """Whether a `raise` statement outside torch made the error."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_raise = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"
    return is_raise and not _PASSES_CALLS_ON.search(
        frame.f_code.co_filename.rpartition("site-packages/")[2]
    )


def _chain(error: BaseException | None) -> list[BaseException]:
    links: list[BaseException] = []
    while error is not None and error not in links:
        links.append(error)
        error = error.__cause__ or error.__context__
    return links


def _unreported_events() -> list[dict[str, Any]]:
    """A worker's events, unless the controller's report has them already."""
    if "mpsshim" not in sys.modules:
        return []
    from mpsshim import report
    from mpsshim.recording import child_processes

    member = child_processes.member
    if member is not None and member.has_parent():
        return []
    return [dataclasses.asdict(event) for event in report().events]
