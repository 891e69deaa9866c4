"""Parse the command line, and run the module of the command that it names."""

import argparse
import importlib
from collections.abc import Sequence
from typing import Any

from mpsshim.base.release import __version__
from mpsshim.runtime import at_exit


def main(argv: Sequence[str] | None = None) -> int:
    at_exit.cancel()
    options = _parser().parse_args(argv)
    module = {"list": "listing"}.get(options.command, options.command)
    try:
        return int(importlib.import_module(f"{__package__}.{module}").main(options))
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mpsshim",
        description="Run unmodified PyTorch code on Apple's GPU (MPS).",
        epilog="Begin with `mpsshim doctor`. Then put `import mpsshim` at the top of your notebook "
        'or script, and ask your library for the device "mps".',
    )
    parser.add_argument("--version", action="version", version=f"mpsshim {__version__}")
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )

    def add(name: str, job: str, **options: Any) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=job, description=f"This will {job}.", **options)

    doctor = add("doctor", "check the installation and try each patch")
    doctor.add_argument("--json", action="store_true", help="print every detail, for a bug report")
    add("demo", "train a small model without mpsshim, then with it")
    run = add(
        "run",
        "run a script as python would, with mpsshim on",
        usage="mpsshim run [options] (script.py | -m module) [args ...]",
        epilog='mpsshim does not choose the device: the script must ask for "mps" or, with '
        '--cuda, for "cuda".',
        allow_abbrev=False,
    )
    _add_run_options(run, report="write every change to this file, as JSON")
    compare = add(
        "compare",
        "run a script on the GPU and on the CPU, and say whether they agree",
        usage="mpsshim compare [options] (script.py | -m module) [args ...]",
        epilog='The script must ask for "mps" or, with --cuda, for "cuda". The exit status is 0 if '
        "they agree, 1 if they differ, and 2 if there is no verdict.",
        allow_abbrev=False,
    )
    job = "stop each run after this many optimizer steps: 50 by default, or all"
    compare.add_argument("--steps", default="50", metavar="N", help=job)
    job = "run in the working folder itself, and not in a copy of it"
    compare.add_argument("--in-place", action="store_true", help=job)
    _add_run_options(compare, report="write the verdict to this .html or .json file")
    add("list", "show every patch and variable")
    return parser


def _add_run_options(run: argparse.ArgumentParser, report: str) -> None:
    run.add_argument(
        "--float64",
        metavar="MODE",
        help="exact keeps float64, on the CPU; narrow makes it float32; auto, the default, "
        "narrows except where a library is known to need float64",
    )
    for flag, job in (
        ("--cuda", "run code that was written for CUDA on Apple's GPU"),
        ("--heal", "check the GPU against the CPU, and repair what is wrong"),
        ("--verify", "find the first operation that is wrong or makes a NaN"),
        ("--strict", "stop at damaged values, a CPU fallback or a failed patch"),
        ("--simulate", "provide a simulated GPU, on Linux"),
    ):
        run.add_argument(flag, action="store_true", help=job)
    run.add_argument("--report", metavar="FILE", help=report)
    for flag, state in (("--enable", "on"), ("--disable", "off")):
        job = f"turn a patch {state}; `mpsshim list` has their names"
        run.add_argument(flag, action="append", default=[], metavar="PATCH", help=job)
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    run.set_defaults(error=run.error)
