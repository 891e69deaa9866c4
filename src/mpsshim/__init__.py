"""Run unmodified PyTorch code on Apple's GPU. Importing this package activates the shim.

PYTEST_DONT_REWRITE, or pytest warns that a part of a plugin's package was imported before it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mpsshim.base.exceptions import PrecisionWarning, StrictError
from mpsshim.base.release import __version__
from mpsshim.dtypes.float64_on_cpu import float64_on_cpu
from mpsshim.dtypes.modes import float64
from mpsshim.patching.edits import Edits
from mpsshim.patching.patch import Patch, State
from mpsshim.runtime.activation import activate as _activate
from mpsshim.runtime.activation import load_into_shell as _load_into_shell
from mpsshim.runtime.manager import disable, disabled, enable, status
from mpsshim.runtime.report import report

if TYPE_CHECKING:  # `__getattr__` imports them, with torch, when they are used
    from mpsshim.comparing.comparison import Comparison as Comparison
    from mpsshim.comparing.functions import compare as compare

__all__ = [
    "Edits",
    "Patch",
    "PrecisionWarning",
    "State",
    "StrictError",
    "__version__",
    "disable",
    "disabled",
    "enable",
    "float64",
    "float64_on_cpu",
    "report",
    "status",
]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext mpsshim`."""
    _load_into_shell()


def unload_ipython_extension(shell: Any) -> None:
    """`%unload_ext mpsshim`."""
    disable()


def __getattr__(name: str) -> Any:
    if name in ("simulator", "events"):
        return importlib.import_module(f"{__name__}.{name}")
    if module := {"compare": "functions", "Comparison": "comparison"}.get(name):
        return getattr(importlib.import_module(f"{__name__}.comparing.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_activate()
