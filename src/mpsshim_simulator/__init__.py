"""A simulated `mps` device for Linux builds of torch. This Python API is provisional.

Importing this package, before or after torch, starts the device. It never imports `mpsshim`, so
code fails on it as it would on a Mac.
"""

# `mpsshim.simulator` may have loaded these already, in which case only this line binds them here.
from . import control, errors, faults, versions  # noqa: F401
from .control import (
    NEWEST_MACOS,
    convolution_limit,
    counts,
    fault,
    is_running,
    start,
    start_if_asked,
)
from .errors import SimulatorError

__all__ = [
    "NEWEST_MACOS",
    "SimulatorError",
    "convolution_limit",
    "counts",
    "fault",
    "is_running",
    "start",
    "start_if_asked",
]

start_if_asked()
