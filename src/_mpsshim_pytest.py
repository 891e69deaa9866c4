"""The pytest plugin: `pytest --mps-simulate` gives a suite an `mps` device. Inert unless asked.

It lies outside the package because pytest imports it always, and importing `mpsshim` activates.
"""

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
    if config.option.mps_simulate or config.option.mps_shim:
        config.pluginmanager.register(_Lines(config), "mpsshim-lines")


class _Lines:
    """Collects the lines that the shim changed and, without it, those at which MPS refused."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.lines: dict[str, str] = {}  # by place and cause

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
            self.lines[line] = line

    def pytest_sessionfinish(self) -> None:
        if "mpsshim" in sys.modules:
            from mpsshim import report
            from mpsshim.recording.formatting import describe

            for event in report().events:
                self.lines.setdefault(f"{event.site} {event.what}", describe(event))
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["mpsshim"] = self.lines

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.lines.update(getattr(node, "workeroutput", {}).get("mpsshim", {}))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        device = "MPS" if sys.platform == "darwin" else "a simulated MPS device"
        terminalreporter.section(f"mpsshim: lines that need it on {device}")
        for line in sorted(self.lines.values()) or ["none"]:
            terminalreporter.write_line(line)

    def _relative(self, path: object) -> str:
        inside = str(path).removeprefix(f"{self.config.rootpath}{os.sep}")
        return inside.rpartition(f"site-packages{os.sep}")[2]
