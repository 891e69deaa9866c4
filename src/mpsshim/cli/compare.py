"""`mpsshim compare`: run a script on the GPU and on the CPU, and give the verdict."""

import argparse
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from mpsshim.base.stderr import say
from mpsshim.cli import output, run
from mpsshim.comparing import folders, scripts
from mpsshim.comparing.comparison import Comparison
from mpsshim.recording import report_file

_STATUS = {"agree": 0, "differ": 1, "unknown": 2}


def main(options: argparse.Namespace) -> int:
    program, variables, steps = run.program_of(options), run.variables_of(options), _steps(options)
    if not options.module and not os.path.exists(program[0]):
        options.error(f"there is no file called {program[0]}")
    report = options.report and os.path.abspath(os.path.expanduser(options.report))
    if report and not report.lower().endswith((".html", ".json")):
        options.error(
            f"the report's name must end in .html or .json, and {options.report} does not"
        )
    for ending in (signal.SIGTERM, signal.SIGHUP):  # leave by way of the clean-up, as Ctrl-C does
        signal.signal(ending, lambda number, frame: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="mpsshim-compare-", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        try:
            folder = None if options.in_place else folders.Copy(Path.cwd(), scratch)
            say(f"mpsshim compare: {folder.notice() if folder else 'No file is protected.'}")
            with _Progress() as progress:
                found = scripts.compare(program, steps, variables, scratch, folder, progress.show)
        except folders.TooLarge as error:
            options.error(
                f"{error}; use a smaller one or, if the script writes nothing, --in-place"
            )
        except OSError as error:
            options.error(f"the runs could not be set up: {error}")
    _print(found)
    if report:
        is_html = report.lower().endswith(".html")
        try:
            report_file.write_text(
                report, found.to_html() if is_html else json.dumps(found.to_dict(), indent=2) + "\n"
            )
        except OSError as error:
            say(
                f"mpsshim compare: the report cannot be written to {options.report}: {error.strerror}"
            )
    return _STATUS[found.verdict]


def _steps(options: argparse.Namespace) -> int | None:
    word = options.steps.strip().lower().replace(",", "").replace("_", "")
    if word != "all" and not (word.isdecimal() and int(word) > 0):
        options.error(f"--steps takes a whole number above 0, or all, and not {options.steps}")
    return None if word == "all" else int(word)


def _print(found: Comparison) -> None:
    print(found.headline())
    for label, text in found.rows():
        output.print_wrapped(f"{label}: {text}", "  ", 4)
    if found.error:
        print(f"\n{found.error}")


class _Progress:
    """One line that a terminal rewrites. A log gets a line for each run."""

    def __enter__(self) -> "_Progress":
        self._run = ""
        return self

    def show(self, text: str) -> None:
        if sys.stderr.isatty():
            width = os.get_terminal_size(2).columns or 80
            print(
                f"\r\033[K{f'mpsshim compare: {text}'[: width - 1]}",
                end="",
                file=sys.stderr,
                flush=True,
            )
        elif not (self._run and text.startswith(f"{self._run}:")):
            self._run = text
            say(f"mpsshim compare: {text}")

    def __exit__(self, *error: object) -> None:
        if sys.stderr.isatty():
            print("\r\033[K", end="", file=sys.stderr, flush=True)
