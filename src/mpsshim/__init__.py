"""Run unmodified PyTorch code on Apple's GPU. Importing this package activates the shim."""

from typing import Any

import _mpsshim_boot

from .exceptions import PrecisionWarning, StrictError
from .hints import watch_ipython as _watch_ipython
from .hooks import disable, disabled, enable, status
from .precision import float64_on_cpu
from .registry import Patch, State
from .reporting import report
from .version import __version__

__all__ = [
    "Patch",
    "PrecisionWarning",
    "State",
    "StrictError",
    "__version__",
    "disable",
    "disabled",
    "enable",
    "float64_on_cpu",
    "report",
    "status",
]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext mpsshim`."""
    enable()
    _watch_ipython(shell)


def unload_ipython_extension(shell: Any) -> None:
    """`%unload_ext mpsshim`."""
    disable()


def __getattr__(name: str) -> Any:
    if name == "simulator":  # it may have been loaded before this package was
        return _mpsshim_boot.simulator()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_mpsshim_boot.activate()
