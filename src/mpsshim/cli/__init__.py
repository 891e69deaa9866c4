"""The `mpsshim` command."""

import argparse
import importlib
from collections.abc import Sequence

from mpsshim.base.release import __version__
from mpsshim.runtime import at_exit


def main(argv: Sequence[str] | None = None) -> int:
    at_exit.cancel()
    options = _parser().parse_args(argv)
    module = {"list": "listing"}.get(options.command, options.command)
    try:
        return int(importlib.import_module(f"{__name__}.{module}").main(options))
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mpsshim", description="Run unmodified PyTorch code on MPS.")
    parser.add_argument("--version", action="version", version=f"mpsshim {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train a small model without the shim, then with it")

    run = commands.add_parser(
        "run",
        help="run a script as python would, with the shim on",
        usage="mpsshim run [options] (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    run.add_argument("--simulate", action="store_true", help="provide a simulated mps device")
    run.add_argument(
        "--float64",
        metavar="MODE",
        help="exact keeps float64, on the CPU; narrow makes it float32; auto is the default",
    )
    run.add_argument("--strict", action="store_true", help="as MPSSHIM_STRICT=1")
    run.add_argument("--heal", action="store_true", help="repair MPS ops that are wrong or refuse")
    run.add_argument("--verify", action="store_true", help="check MPS ops against the CPU")
    run.add_argument("--report", metavar="FILE", help="write the JSON report there")
    for flag, state in (("--enable", "on"), ("--disable", "off")):
        run.add_argument(
            flag, action="append", default=[], metavar="PATCH", help=f"turn a patch {state}"
        )
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    run.set_defaults(error=run.error)

    commands.add_parser("list", help="show every patch and variable")
    doctor = commands.add_parser("doctor", help="check the installation and each patch")
    doctor.add_argument("--json", action="store_true", help="print JSON, to paste into a report")
    return parser
