"""The simulator's API under its first name. Importing it activates the shim and starts no device.

New code should `import mpsshim_simulator`, which starts the device and leaves the shim off.
"""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator

__all__ = [
    "NEWEST_MACOS",
    "SimulatorError",
    "convolution_limit",
    "counts",
    "fault",
    "is_running",
    "start",
]


@contextlib.contextmanager
def _without_running_init(package: str) -> Iterator[None]:
    """Let a package's modules be imported, and leave its `__init__.py` for a later import."""
    spec = None if package in sys.modules else importlib.util.find_spec(package)
    if spec is None:
        yield
        return
    sys.modules[package] = importlib.util.module_from_spec(spec)
    try:
        yield
    finally:
        del sys.modules[package]


with _without_running_init("mpsshim_simulator"):
    from mpsshim_simulator.control import (
        NEWEST_MACOS,
        convolution_limit,
        counts,
        fault,
        is_running,
        start,
    )
    from mpsshim_simulator.errors import SimulatorError
