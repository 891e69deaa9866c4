"""A simulated `mps` device for Linux builds of torch. This Python API is provisional.

Importing this package, before or after torch, starts the device. It never imports `mpsshim`, so
code fails on it as it would on a Mac.

PYTEST_DONT_REWRITE, or pytest warns that a part of a plugin's package was imported before it.
"""

# `mpsshim.simulator` may have loaded these already, in which case only this line binds them here.
from . import control, errors, faults, versions  # noqa: F401
from .control import (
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
    start,
    start_if_asked,
    surviving_aborts,
)
from .errors import SimulatedAbort, SimulatorError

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
    "start_if_asked",
    "surviving_aborts",
]

start_if_asked()
