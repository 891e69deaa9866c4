"""The pytest plugin: `pytest --mps-simulate` gives a suite an `mps` device. Inert unless asked.

It lies outside the package because pytest imports it always, and importing `mpsshim` activates.
"""

import dataclasses
import os
import re
import sys
from collections.abc import Generator
from typing import Any

import pytest

import _mpsshim_boot as boot
from _mpsshim_env import switch

_TORCH_OR_SHIM = re.compile(r"(^|/)(torch|mpsshim|mpsshim_simulator)/")
_FROM_MPS = re.compile(r"\bMPS\b|\bmps\b")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mpsshim")
    group.addoption(
        "--mps-simulate",
        action="store_true",
        help="provide an mps device (the real one on a Mac), and list the lines that need mpsshim",
    )
    group.addoption("--mps-shim", action="store_true", help="turn mpsshim on, as MPSSHIM=1 does")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest, which may ask whether MPS is available."""
    options = early_config.known_args_namespace
    if options.mps_shim and switch("MPSSHIM") is not False:
        os.environ["MPSSHIM"] = "1"
    if options.mps_simulate and sys.platform != "darwin":
        os.environ["MPSSHIM_SIMULATE"] = "1"
    if options.mps_simulate or options.mps_shim:
        os.environ.setdefault("MPSSHIM_LOG", "quiet")  # the terminal summary has it all
        boot.start()


def pytest_configure(config: pytest.Config) -> None:
    if config.option.mps_simulate:
        import torch

        if not torch.backends.mps.is_available():  # its MPS tests would be skipped in silence
            raise pytest.UsageError(
                "--mps-simulate: no mps device; `MPSSHIM_SIMULATE=1 python -c 'import torch'` prints why"
            )
    if config.option.mps_shim:
        import mpsshim  # noqa: F401  # before xdist starts workers, so that they report to this process
    if config.option.mps_simulate or config.option.mps_shim:
        config.pluginmanager.register(_Lines(config), "mpsshim-lines")


class _Lines:
    """Collects the lines that the shim changed and, without it, those at which MPS refused."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.failures: set[str] = set()
        self.sent: list[dict[str, Any]] = []  # by workers that cannot report to this process

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        yield
        failure = call.excinfo
        if failure is None or not isinstance(failure.value, (TypeError, RuntimeError, ValueError)):
            return
        message = (str(failure.value).strip().splitlines() or [""])[0]
        entries = [
            e for e in failure.traceback if not _TORCH_OR_SHIM.search(self._relative(e.path))
        ]
        if entries and _FROM_MPS.search(message):
            line = f"{self._relative(entries[-1].path)}:{entries[-1].lineno + 1}: fails: {message[:150]}"
            self.failures.add(line)

    def pytest_sessionfinish(self) -> None:
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["mpsshim"] = (sorted(self.failures), _unreported_events())

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        failures, events = getattr(node, "workeroutput", {}).pop("mpsshim", ((), ()))
        self.failures.update(failures)
        self.sent += events

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        device = "MPS" if sys.platform == "darwin" else "a simulated MPS device"
        terminalreporter.section(f"mpsshim: lines that need it on {device}")
        for line in sorted([*self.failures, *self._changes()]) or ["none"]:
            terminalreporter.write_line(line)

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
        return [describe(event) for event in totals.values()]

    def _relative(self, path: object) -> str:
        inside = str(path).removeprefix(f"{self.config.rootpath}{os.sep}")
        return inside.rpartition(f"site-packages{os.sep}")[2]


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
