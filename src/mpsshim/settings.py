"""The registry of environment variables. Parsing, the docs and `mpsshim list` all come from it."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from _mpsshim_boot import SWITCHES, nearest, read, switch, warn, warn_of_value

STRICT_KINDS = ("precision", "cpu", "patches")


class Variable(NamedTuple):
    name: str
    values: str
    meaning: str
    is_for_users: bool = True


VARIABLES = (
    Variable(
        "MPSSHIM",
        "1, 0",
        "1 activates at start-up; 0 keeps everything off, even after `import mpsshim` or `enable()`",
    ),
    Variable(
        "MPSSHIM_STRICT",
        "precision, cpu, patches; 1 for all",
        "raise `StrictError` on damaged values, on a trip to the CPU that you did not ask for, "
        "or when a patch fails; comma-separated",
    ),
    Variable("MPSSHIM_LOG", "quiet, summary (default), verbose", "what goes to stderr"),
    Variable("MPSSHIM_REPORT", "a path", "write the report there as JSON at exit"),
    Variable(
        "MPSSHIM_CPU_OPS",
        "op names",
        "comma-separated ops to run on the CPU although MPS has a kernel; needs `missing_ops` or `verify`",
    ),
    Variable(
        "MPSSHIM_SIMULATE", "1, 0", "provide a simulated `mps` device; independent of MPSSHIM"
    ),
    Variable(
        "MPSSHIM_SIMULATE_MACOS",
        "a version",
        "the macOS version that the simulator imitates; default: the newest",
    ),
    Variable("MPSSHIM_VERIFY_DIR", "a folder", "where `verify` writes its reproductions"),
    Variable(
        "MPSSHIM_PARENT", "", "tells child processes who reports for them", is_for_users=False
    ),
)


def variable_of(patch: str) -> str:
    return f"MPSSHIM_{patch.upper()}"


def all_off() -> bool:
    return switch("MPSSHIM") is False


def mode(patch: str) -> str | None:
    """`auto`, `on` or `off`; None if the patch's variable is unset."""
    return _choice(variable_of(patch), ("auto", "on", "off"), on="on", off="off")


def log_level() -> str:
    levels = ("quiet", "summary", "verbose")
    return _choice("MPSSHIM_LOG", levels, on="verbose", off="quiet") or "summary"


def strict(kind: str) -> bool:
    kinds: set[str] = set()
    for word in map(str.lower, words("MPSSHIM_STRICT")):
        if word in STRICT_KINDS:
            kinds.add(word)
        elif word == "all" or SWITCHES.get(word):
            kinds.update(STRICT_KINDS)
        elif word not in SWITCHES:
            warn_of_value("MPSSHIM_STRICT", word, (*STRICT_KINDS, "1", "0"))
    return kind in kinds


def words(name: str) -> list[str]:
    """The items of a list-valued variable."""
    return re.findall(r"[^\s,;'\"]+", read(name))


def path(name: str) -> str | None:
    value = read(name)
    return os.path.abspath(os.path.expanduser(value)) if value else None


def check(patches: Iterable[str]) -> None:
    """Warn now of every name or value that is not understood, rather than at its first use."""
    known = {variable.name for variable in VARIABLES}
    for patch in patches:
        known.add(variable_of(patch))
        mode(patch)
    for name in sorted(os.environ):
        if name.upper().startswith("MPSSHIM_") and name not in known and read(name):
            warn(
                f"{name} is no setting and is ignored; did you mean {nearest(name.upper(), known)}?"
            )
    log_level()
    strict("patches")


def _choice(name: str, choices: tuple[str, ...], on: str, off: str) -> str | None:
    value = read(name).lower()
    if value in SWITCHES:
        return on if SWITCHES[value] else off
    if value in choices:
        return value
    if value:
        warn_of_value(name, read(name), choices)
    return None
