"""Read an environment variable as people type it, and write to stderr without ever raising.

The start-up module, the simulator and the shim all need this, so it imports none of them, and
nothing that Python has not loaded already.

PYTEST_DONT_REWRITE, or pytest warns that a part of a plugin's package was imported before it.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

SWITCHES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
# Packages that need NVIDIA's GPUs: those that have a stand-in, and some that have none.
STAND_INS = ("flash_attn", "xformers", "triton")
CUDA_ONLY = (
    *STAND_INS,
    *("mamba_ssm", "causal_conv1d", "apex", "deepspeed", "transformer_engine", "tinycudann"),
    *("cupy", "pycuda", "nvdiffrast", "flash_attn_interface", "flashinfer", "sageattention"),
)

_warned: set[str] = set()


def read(name: str) -> str:
    """A variable's value without stray spaces and quotes; empty if it is unset."""
    return os.environ.get(name, "").strip(" \t\r\n\xa0'\"\u2018\u2019\u201c\u201d")


def switch(name: str) -> bool | None:
    """An on-or-off variable; None if it is unset or not understood."""
    value = read(name)
    if value and value.lower() not in SWITCHES:
        warn_of_value(name, value, SWITCHES)
    return SWITCHES.get(value.lower())


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that is most like a mistyped word."""
    import difflib

    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]


def warn_of_value(name: str, value: str, choices: Iterable[str]) -> None:
    """Say that a variable's value is ignored, and which one may have been meant."""
    warn(
        f"{name}={value} is not understood and is ignored; did you mean "
        f"{nearest(value.lower(), choices)}? It takes: {', '.join(choices)}"
    )


def warn(message: str) -> None:
    """Warn once. It never raises, since it may run inside the user's import under `-W error`."""
    import warnings

    if message not in _warned:
        _warned.add(message)
        try:
            warnings.warn_explicit(f"mpsshim: {message}", UserWarning, "mpsshim", 0)
        except Exception:
            say(f"mpsshim: {message}")


def say(text: str) -> None:
    """Write a line to stderr, if there is one."""
    try:
        os.fstat(2)  # text buffered for a closed descriptor would change the exit status
        sys.stderr.write(text + "\n")
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):
        pass
