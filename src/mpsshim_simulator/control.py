"""Start the simulated device, read its counters and switch its faults."""

import contextlib
import ctypes
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager

from _mpsshim_env import SWITCHES, read, say, switch, warn

from .errors import SimulatedAbort, SimulatorError
from .faults import FAULTS, Fault
from .versions import Version, parse_macos, torch_version

NEWEST_MACOS: Version = (27, 0)

_lock = threading.RLock()
_device: ctypes.CDLL | None = None
_macos = NEWEST_MACOS  # the version that the running device imitates
_active_rows: set[int] = set()  # indices into FAULTS
_start_attempted = False


def start(macos: Version | None = None) -> None:
    """Give torch an `mps` device that imitates a version of macOS, such as `(14, 4)`.

    The default is `MPSSHIM_SIMULATE_MACOS`, or else the newest. A process has one device: a second
    call does nothing, or raises `SimulatorError` if it names another version.
    """
    global _start_attempted
    wanted = None if macos is None else _checked(macos)
    _start_attempted = True  # first, or importing torch could start the default version
    import torch  # noqa: F401 - outside the lock, since torch's import hooks call this module

    with _lock:
        if _device is None:
            _install(wanted or _macos_setting() or NEWEST_MACOS)
        elif wanted not in (None, _macos):
            raise SimulatorError(
                f"the simulator already imitates macOS {_macos[0]}.{_macos[1]} and cannot change; "
                "set MPSSHIM_SIMULATE_MACOS before it starts"
            )


def start_if_asked() -> None:
    """Start once, unless `MPSSHIM_SIMULATE=0`; a failure goes to stderr and leaves no device.

    Importing this package asks for the device. On a Mac the real one serves.
    """
    asked = switch("MPSSHIM_SIMULATE")
    if asked is False or (asked is None and sys.platform == "darwin"):
        return
    import torch  # noqa: F401 - with the variable set, torch's import hook starts the device

    if not _start_attempted:
        try:
            start()
        except SimulatorError as error:
            say(f"mpsshim: no simulated device: {error}")


def is_running() -> bool:
    """Whether this process has the simulated device."""
    return _device is not None


def counts() -> dict[str, int]:
    """Kernels run, tensors copied to or from the CPU, ops that fell back, and waits for the GPU."""
    names = ("kernels", "transfers", "fallbacks", "waits")
    return {name: _running().sim_count(index) for index, name in enumerate(names)}


def device_was_created() -> bool:
    """Whether the process has done something that, on a Mac, creates the Metal device."""
    return bool(_running().sim_device_was_created())


@contextlib.contextmanager
def fault(name: str) -> Iterator[None]:
    """Turn on a fault of `faults/` for a block, even if the imitated versions do not have it."""
    rows = {index for index, row in enumerate(FAULTS) if row.name == name}
    if not rows:
        known = ", ".join(sorted({row.name for row in FAULTS}))
        raise ValueError(f"no simulated fault is called {name!r}; there are: {known}")
    added = rows - _active_rows
    try:
        for index in added:
            _switch_row(index, True)
        yield
    finally:
        for index in added:
            _switch_row(index, False)


@contextlib.contextmanager
def noise(seed: int = 1) -> Iterator[None]:
    """For a block, round differently from the CPU and draw other random numbers; 0 does neither.

    Each change of the seed restarts the device's random stream, from torch's seed.
    """
    if not isinstance(seed, int) or seed < 0:
        raise ValueError(f"the seed of the noise must be a whole number from 0 up, not {seed!r}")
    before = _set_noise(seed)
    try:
        yield
    finally:
        _set_noise(before)


def convolution_limit(elements: int) -> AbstractContextManager[None]:
    """Lower the sample size, 2^31-1 on a Mac, above which a convolution has no kernel."""
    return _changed("sim_limit_convolution", elements)


def array_limit(elements: int) -> AbstractContextManager[None]:
    """Lower the size, 2^32 on a Mac, above which `softmax` aborts and `bmm` is wrong."""
    return _changed("sim_limit_array", elements)


def memory_limit(recommended_bytes: int) -> AbstractContextManager[None]:
    """Change the recommended size, 16 GiB by default, from which the other limits follow."""
    if not isinstance(recommended_bytes, int) or not 0 < recommended_bytes < 2**56:
        raise ValueError(f"the limit must be a positive number of bytes, not {recommended_bytes!r}")
    return _changed("sim_limit_memory", recommended_bytes)


def races() -> AbstractContextManager[None]:
    """Crash, as a Mac can up to torch 2.14, when two threads use the device at the same time."""
    return _changed("sim_crash_on_races", True)


@contextlib.contextmanager
def surviving_aborts() -> Iterator[None]:
    """Raise `SimulatedAbort` as the block ends, if a Mac would have ended the process in it.

    The kernel itself raises a `RuntimeError`. Code in the block gains nothing by catching that.
    """
    device = _running()
    was_on = device.sim_survive_aborts(True)
    try:
        yield
    finally:
        message = device.sim_first_abort().decode()
        device.sim_survive_aborts(was_on)
        if message:
            raise SimulatedAbort(message) from None


def _install(macos: Version) -> None:
    """Load the compiled device, and register the kernels and faults of this torch and macOS."""
    global _device, _macos
    import torch

    if torch.backends.mps.is_built():
        raise SimulatorError("this torch already has a real MPS backend; unset MPSSHIM_SIMULATE")
    if sys.platform != "linux":
        raise SimulatorError(f"it runs on Linux only, and this is {sys.platform}")
    from . import attention, build, lstm, noisy_ops, ops, python_side  # these import torch

    release = torch_version()
    fallback = _fallback_enabled(release)
    try:
        device = ctypes.CDLL(str(build.library()))
    except OSError as error:
        raise SimulatorError(f"{error}; delete that file to have it compiled again") from error
    device.sim_count.restype = ctypes.c_int64
    device.sim_noise.restype = ctypes.c_uint64
    device.sim_first_abort.restype = ctypes.c_char_p
    advice = _missing_op_advice(release, torch.version.git_version)
    device.sim_start(*release, *macos, fallback, advice.encode())
    for op, kind in ops.kernels(release).items():
        device.sim_kernel(op.encode(), kind.encode())
    for op, computes in ops.sparse_kernels().items():
        device.sim_sparse_kernel(op.encode(), computes)
    for op, adds_terms in noisy_ops.table().items():
        device.sim_noisy_op(op.encode(), adds_terms)
    _device, _macos = device, macos
    _set_noise(_noise_setting())
    for index, row in enumerate(FAULTS):
        for op in row.ops.split():
            words = (f"aten::{op}", row.condition, row.effect, row.message)
            device.sim_fault(index, *(word.encode() for word in words))
        _switch_row(index, row.exists_in(release, macos))
    python_side.install(release, macos)
    attention.install(_active_row, lambda on: _changed("sim_enter_fused_kernel", on))
    lstm.install(_active_row)


@contextlib.contextmanager
def _changed(setter: str, value: int) -> Iterator[None]:
    """Change a setting of the compiled device for a block. Its setter returns the earlier value."""
    exchange = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)((setter, _running()))
    before = exchange(value)
    try:
        yield
    finally:
        exchange(before)


def _active_row(name: str) -> Fault | None:
    return next((FAULTS[index] for index in _active_rows if FAULTS[index].name == name), None)


def _running() -> ctypes.CDLL:
    if _device is None:
        raise SimulatorError(
            "the simulator is not running; import mpsshim_simulator, "
            "or set MPSSHIM_SIMULATE=1 and import torch"
        )
    return _device


def _switch_row(index: int, on: bool) -> None:
    _running().sim_switch(index, on)
    if on:
        _active_rows.add(index)
    else:
        _active_rows.discard(index)


def _set_noise(seed: int) -> int:
    """Give the noise a seed, and return the one that it had."""
    fitted = seed and (seed - 1) % (2**64 - 1) + 1  # no large seed may come to mean none
    return int(_running().sim_noise(ctypes.c_uint64(fitted)))


def _fallback_enabled(release: Version) -> bool:
    """Read `PYTORCH_ENABLE_MPS_FALLBACK` as this release of torch does."""
    value = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0")
    if release >= (2, 8):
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


def _missing_op_advice(release: Version, commit: str) -> str:
    """The sentence of the "not currently implemented" error that differs between releases."""
    issues = "https://github.com/pytorch/pytorch/issues"
    if release <= (2, 5):
        return (
            "If you want this op to be added in priority during the prototype phase of this "
            f"feature, please comment on {issues}/77764."
        )
    return (
        f"If you want this op to be considered for addition please comment on {issues}/141287 and "
        f"mention use-case, that resulted in missing op as well as commit hash {commit}."
    )


def _macos_setting() -> Version | None:
    """The version in `MPSSHIM_SIMULATE_MACOS`; None if it is unset or not understood."""
    value = read("MPSSHIM_SIMULATE_MACOS")
    macos = parse_macos(value)
    if value and macos is None:
        warn(f"MPSSHIM_SIMULATE_MACOS={value} is ignored; it takes a version such as 14 or 15.1")
    return macos


def _noise_setting() -> int:
    """The seed in `MPSSHIM_SIMULATE_NOISE`; 0 if it is off, unset or not understood."""
    value = read("MPSSHIM_SIMULATE_NOISE")
    if value.lower() in SWITCHES:
        return int(SWITCHES[value.lower()])
    with contextlib.suppress(ValueError):
        if (seed := int(value or 0)) >= 0:
            return seed
    warn(
        f"MPSSHIM_SIMULATE_NOISE={value} is not understood and is ignored; it takes 1, 0, or "
        "another positive whole number as the seed of the noise"
    )
    return 0


def _checked(macos: object) -> Version:
    """The major and minor version in an argument of `start`."""
    match macos:
        case (int(major), int(minor), *_):
            return major, minor
    raise TypeError(f"macos must be a pair of integers such as (14, 4), not {macos!r}")
