"""Start the simulated device, read its counters and switch its faults."""

import contextlib
import ctypes
import os
import sys
import threading
import warnings
from collections.abc import Iterator

from _mpsshim_env import read, say, switch, warn

from .errors import SimulatorError
from .faults import FAULTS, Macos

NEWEST_MACOS = (27, 0)

_lock = threading.RLock()
_device: ctypes.CDLL | None = None
_active: set[int] = set()
_tried = False


def start(macos: Macos | None = None) -> None:
    """Give torch an `mps` device that imitates this macOS version. A second call does nothing."""
    global _device, _tried
    _tried = True
    import torch

    with _lock:
        if _device is not None:
            return
        if torch.backends.mps.is_built():
            raise SimulatorError(
                "this torch already has a real MPS backend; unset MPSSHIM_SIMULATE"
            )
        if sys.platform != "linux":
            raise SimulatorError(f"it runs on Linux only, and this is {sys.platform}")
        from .build import library
        from .ops import kernels
        from .python_side import install

        minor, macos = int(torch.__version__.split(".")[1]), macos or NEWEST_MACOS
        fallback = _fallback_enabled(minor)
        path = library()
        try:
            device = ctypes.CDLL(str(path))
        except OSError as error:
            raise SimulatorError(f"{error}; delete that file to have it compiled again") from error
        device.sim_count.restype = device.sim_limit_convolution.restype = ctypes.c_int64
        advice = _missing_op_advice(minor, torch.version.git_version)
        device.sim_start(minor, macos[0] * 100 + macos[1], fallback, advice.encode())
        for op, kind in kernels(minor).items():
            device.sim_kernel(op.encode(), kind.encode())
        _device = device
        for index, row in enumerate(FAULTS):
            for op in row.ops.split():
                words = (f"aten::{op}", row.condition, row.effect, row.message)
                device.sim_fault(index, *(word.encode() for word in words))
            _switch(index, row.exists_in(minor, macos))
        install(minor, lambda name: any(FAULTS[i].name == name for i in _active))


def start_if_asked() -> None:
    """Start once, unless `MPSSHIM_SIMULATE=0`; a failure goes to stderr and leaves no device.

    Importing this package asks for the device. On a Mac the real one serves.
    """
    asked = switch("MPSSHIM_SIMULATE")
    if asked is False or (asked is None and sys.platform == "darwin"):
        return
    import torch  # noqa: F401 - with the variable set, this comes back here and starts the device

    if not _tried:
        try:
            start(_macos_setting())
        except SimulatorError as error:
            say(f"mpsshim: no simulated device: {error}")


def is_running() -> bool:
    """Whether this process has the simulated device."""
    return _device is not None


def counts() -> dict[str, int]:
    """Kernels run, tensors copied between CPU and device, and ops that fell back, so far."""
    names = ("kernels", "transfers", "fallbacks")
    return {name: _running().sim_count(index) for index, name in enumerate(names)}


@contextlib.contextmanager
def fault(name: str) -> Iterator[None]:
    """Have a refusal or bug of `faults.py`, whichever torch and macOS are imitated."""
    rows = {index for index, row in enumerate(FAULTS) if row.name == name}
    if not rows:
        known = ", ".join(sorted({row.name for row in FAULTS}))
        raise ValueError(f"no simulated fault is called {name!r}; there are: {known}")
    added = rows - _active
    try:
        for index in added:
            _switch(index, True)
        yield
    finally:
        for index in added:
            _switch(index, False)


@contextlib.contextmanager
def convolution_limit(elements: int) -> Iterator[None]:
    """Lower the sample size, 2^31-1 on a Mac, above which a convolution has no kernel."""
    before = _running().sim_limit_convolution(ctypes.c_int64(elements))
    try:
        yield
    finally:
        _running().sim_limit_convolution(ctypes.c_int64(before))


def _running() -> ctypes.CDLL:
    if _device is None:
        raise SimulatorError(
            "the simulator is not running; set MPSSHIM_SIMULATE=1 and import torch"
        )
    return _device


def _switch(index: int, on: bool) -> None:
    _running().sim_switch(index, on)
    (_active.add if on else _active.discard)(index)


def _fallback_enabled(minor: int) -> bool:
    value = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0")
    if minor >= 8:
        return value != "0"
    try:
        return int(value) != 0
    except ValueError:
        warnings.warn(
            f"PYTORCH_ENABLE_MPS_FALLBACK={value!r} is ignored: before torch 2.8 it must be a "
            "number, and a Mac is expected to fail as torch loads",
            stacklevel=1,
        )
        return False


def _missing_op_advice(minor: int, commit: str) -> str:
    issues = "https://github.com/pytorch/pytorch/issues"
    if minor <= 5:
        return (
            "If you want this op to be added in priority during the prototype phase of this "
            f"feature, please comment on {issues}/77764."
        )
    return (
        f"If you want this op to be considered for addition please comment on {issues}/141287 and "
        f"mention use-case, that resulted in missing op as well as commit hash {commit}."
    )


def _macos_setting() -> tuple[int, int] | None:
    value = read("MPSSHIM_SIMULATE_MACOS")
    parts = value.lower().removeprefix("macos").strip().replace(",", ".").split(".")
    if all(part.isdecimal() for part in parts):
        return int(parts[0]), int(parts[1]) if parts[1:] else 0
    if value:
        warn(f"MPSSHIM_SIMULATE_MACOS={value} is ignored; it takes a version such as 14 or 15.1")
    return None
