"""`mpsshim run`: set the variables and become `python`."""

import argparse
import os
import sys

from mpsshim.base import settings
from mpsshim.base.stderr import nearest, say
from mpsshim.cli import install_checks
from mpsshim.runtime import discovery

# Without the .pth file: activate, then do what `python` would.
_LAUNCHER = """
import os, runpy, sys, mpsshim
del sys.argv[0]
if sys.argv[0] == "-m":
    del sys.argv[0]
    sys.path[0] = os.getcwd()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def main(options: argparse.Namespace) -> int:
    program = program_of(options)
    variables = {**os.environ, **variables_of(options), "MPSSHIM_RUN": str(os.getpid())}
    if options.report:
        variables["MPSSHIM_REPORT"] = options.report
    if problem := install_checks.pth_problem():
        say(f"mpsshim: child processes will not be patched: {problem}")
        program = ["-c", _LAUNCHER, *program]
    os.execve(sys.executable, [sys.executable, *program], variables)


def program_of(options: argparse.Namespace) -> list[str]:
    """The arguments that `python` would take."""
    script = options.script[1:] if options.script[:1] == ["--"] else options.script
    program: list[str] = ["-m", *options.module, *options.script] if options.module else script
    if not program:
        options.error("name a script, or a module with -m")
    if not options.module and script[0].lower().endswith(".ipynb"):
        options.error("a notebook is not a script; put `import mpsshim` in its first cell instead")
    return program


def variables_of(options: argparse.Namespace) -> dict[str, str]:
    variables = {"MPSSHIM": "0" if settings.all_off() else "1"}
    for flag in ("simulate", "strict", "cuda", "heal", "verify"):
        if getattr(options, flag):
            variables[f"MPSSHIM_{flag.upper()}"] = "1"
    if options.float64 is not None:
        mode = options.float64.strip().lower()
        if mode not in settings.FLOAT64_MODES:
            likely = nearest(mode, settings.FLOAT64_MODES)
            options.error(f"no float64 mode is called {options.float64}; did you mean {likely}?")
        variables["MPSSHIM_FLOAT64"] = mode
    patches = discovery.discover().patches
    for mode, lists in (("on", options.enable), ("off", options.disable)):
        for name in " ".join(lists).lower().replace("-", "_").replace(",", " ").split():
            if name not in patches:
                options.error(f"no patch is called {name}; did you mean {nearest(name, patches)}?")
            chosen = variables.setdefault(settings.variable_of(name), mode)
            if (chosen == "off") != (mode == "off"):
                options.error(f"{name} is both enabled and disabled")
    return variables
