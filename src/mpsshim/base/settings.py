"""The registry of environment variables. Parsing, the docs and `mpsshim list` all come from it."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar, get_args

from _mpsshim_env import CUDA_ONLY as CUDA_ONLY
from _mpsshim_env import STAND_INS as STAND_INS
from _mpsshim_env import SWITCHES, nearest, warn, warn_of_value
from _mpsshim_env import read as read
from _mpsshim_env import switch as switch

Mode = Literal["auto", "on", "off"]
LogLevel = Literal["quiet", "summary", "verbose"]
StrictKind = Literal["precision", "cpu", "patches"]
Float64Mode = Literal["auto", "exact", "narrow"]
Choice = TypeVar("Choice", bound=str)

STRICT_KINDS: tuple[StrictKind, ...] = get_args(StrictKind)
FLOAT64_MODES: tuple[Float64Mode, ...] = get_args(Float64Mode)
EXACT_REMEDY = "set MPSSHIM_FLOAT64=exact to keep float64"
_MODES: tuple[Mode, ...] = get_args(Mode)
_LOG_LEVELS: tuple[LogLevel, ...] = get_args(LogLevel)


class Variable(NamedTuple):
    name: str
    values: str
    meaning: str
    is_for_users: bool = True


VARIABLES = (
    Variable(
        "MPSSHIM",
        "1 or 0",
        "1 turns mpsshim on in every Python that starts. 0 keeps it off, even after "
        "`import mpsshim` or `enable()`.",
    ),
    Variable(
        "MPSSHIM_FLOAT64",
        "auto (the default), exact or narrow",
        "`exact` keeps float64, on the CPU. `narrow` makes it float32. `auto` narrows except where "
        "float64 is the default dtype, or a library is known to need it.",
    ),
    Variable(
        "MPSSHIM_STRICT",
        "a list of precision, cpu and patches, or 1 for all",
        "This raises `StrictError` on damaged values, on a CPU fallback that you did not ask for, "
        "or when a patch fails.",
    ),
    Variable(
        "MPSSHIM_LOG",
        "quiet, summary (the default) or verbose",
        "This says how much mpsshim prints to stderr.",
    ),
    Variable("MPSSHIM_REPORT", "a path", "The report is written there at exit, as JSON."),
    Variable(
        "MPSSHIM_CPU_OPS",
        "op names, with commas between them",
        "These ops run on the CPU although MPS has a kernel. This needs the patch `missing_ops`, "
        "`heal` or `verify`.",
    ),
    Variable(
        "MPSSHIM_CONTIGUOUS_OPS",
        "op names, with commas between them",
        "These ops stay on MPS and get fresh contiguous operands. This needs one of the same patches.",
    ),
    Variable(
        "MPSSHIM_STAND_INS",
        "a list of flash_attn, xformers and triton, or 1 for all",
        "Each of these packages that is absent is supplied, in plain PyTorch.",
    ),
    Variable(
        "MPSSHIM_SIMULATE",
        "1 or 0",
        "1 provides a simulated `mps` device on Linux, whether mpsshim is on or not.",
    ),
    Variable(
        "MPSSHIM_SIMULATE_MACOS",
        "a version",
        "The simulator imitates this macOS, and by default the newest.",
    ),
    Variable(
        "MPSSHIM_SIMULATE_NOISE",
        "1 or 0, or another whole number as a seed",
        "The simulator rounds differently from the CPU, and has a random stream of its own.",
    ),
    Variable(
        "MPSSHIM_VERIFY_DIR",
        "a folder",
        "`verify` and `heal` write their reproductions there. For `heal` the default is "
        "`~/.cache/mpsshim/reproductions`.",
    ),
    Variable(
        "MPSSHIM_PARENT", "", "tells child processes who reports for them", is_for_users=False
    ),
    Variable(
        "MPSSHIM_EXACT_FOR", "", "the patches that chose exact in a parent", is_for_users=False
    ),
    Variable("MPSSHIM_RUN", "", "the process that `mpsshim run` became", is_for_users=False),
)


def variable_of(patch: str) -> str:
    return f"MPSSHIM_{patch.upper()}"


def all_off() -> bool:
    return switch("MPSSHIM") is False


def mode(patch: str) -> Mode | None:
    """`auto`, `on` or `off`; None if the patch's variable is unset."""
    return _choice(variable_of(patch), _MODES, on="on", off="off")


# Each narrowing reads the mode, and `os.environ` takes two exceptions to find that it is unset.
_FLOAT64_KEY = os.environ.encodekey("MPSSHIM_FLOAT64")
_RAW_ENVIRONMENT = vars(os.environ)["_data"]


def float64_mode() -> Float64Mode:
    """The mode that `MPSSHIM_FLOAT64` asks for, where `1` means `exact` and `0` means `narrow`."""
    if _FLOAT64_KEY not in _RAW_ENVIRONMENT:
        return "auto"
    chosen = _choice("MPSSHIM_FLOAT64", FLOAT64_MODES, on="exact", off="narrow")
    return chosen or "auto"


def log_level() -> LogLevel:
    level = _choice("MPSSHIM_LOG", _LOG_LEVELS, on="verbose", off="quiet")
    return level or "summary"


def strict(kind: StrictKind) -> bool:
    """Whether `MPSSHIM_STRICT` forbids this kind of event."""
    return kind in _several("MPSSHIM_STRICT", STRICT_KINDS)


def stand_ins() -> list[str]:
    return _several("MPSSHIM_STAND_INS", STAND_INS)


def _several(name: str, choices: tuple[str, ...]) -> list[str]:
    """The choices that a list names, in any case and with `-` for `_`. `1` and `all` name all."""
    chosen: set[str] = set()
    for word in (word.lower().replace("-", "_") for word in words(name)):
        if word in choices:
            chosen.add(word)
        elif word == "all" or SWITCHES.get(word):
            chosen.update(choices)
        elif word not in SWITCHES:
            warn_of_value(name, word, (*choices, "1", "0"))
    return [choice for choice in choices if choice in chosen]


def words(name: str) -> list[str]:
    """The items of a list-valued variable."""
    return re.findall(r"[^\s,;'\"]+", read(name))


def path(name: str) -> str | None:
    value = read(name)
    return os.path.abspath(os.path.expanduser(value)) if value else None


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mpsshim")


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
    float64_mode()
    strict("patches")
    stand_ins()


def _choice(name: str, choices: tuple[Choice, ...], on: Choice, off: Choice) -> Choice | None:
    """One of the choices, in any case. `1` and `0`, and their synonyms, mean `on` and `off`."""
    value = read(name).lower()
    if value in SWITCHES:
        return on if SWITCHES[value] else off
    if value in choices:
        return choices[choices.index(value)]
    if value:
        warn_of_value(name, read(name), choices)
    return None
