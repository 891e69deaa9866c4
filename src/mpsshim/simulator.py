"""The simulator's API under its first name. Importing it activates the shim and starts no device.

New code should `import mpsshim_simulator`, which starts the device and leaves the shim off.
"""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator

from mpsshim.runtime import manager

__all__ = [
    "NEWEST_MACOS",
    "SimulatedAbort",
    "SimulatorError",
    "array_limit",
    "convolution_limit",
    "counts",
    "device_was_created",
    "fault",
    "is_running",
    "memory_limit",
    "noise",
    "races",
    "start",
    "surviving_aborts",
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
        array_limit,
        convolution_limit,
        counts,
        device_was_created,
        fault,
        is_running,
        memory_limit,
        noise,
        races,
        surviving_aborts,
    )
    from mpsshim_simulator.control import start as _start_device
    from mpsshim_simulator.errors import SimulatedAbort, SimulatorError


def start(macos: tuple[int, int] | None = None) -> None:
    """Start the device, as `mpsshim_simulator.start` does, and apply the patches that it needs."""
    _start_device(macos)
    manager.reconcile()
