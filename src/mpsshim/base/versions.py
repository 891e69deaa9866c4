"""Versions of torch, macOS and libraries, read without importing anything that is not loaded."""

import functools
import sys
from collections.abc import Callable
from typing import Any

# By release of torch, the oldest macOS on which it offers MPS.
_OLDEST_MACOS = ((">=2.15", (15, 0)), (">=2.9", (14, 0)), (">=2.5", (13, 0)), ("", (12, 3)))


def version_of(package: str) -> str | None:
    """The installed version; None if it is not known."""
    if package == "torch" and (loaded := getattr(sys.modules.get("torch"), "__version__", None)):
        return str(loaded)
    import importlib_metadata

    try:
        return importlib_metadata.version(package)
    except importlib_metadata.PackageNotFoundError:
        return None


@functools.cache
def matches(version: str | None, specifier: str) -> bool:
    """Whether a version is in a range. A nightly counts as its release; an unknown one matches."""
    if not specifier or version is None:
        return True
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion, Version

    try:
        return Version(version).base_version in SpecifierSet(specifier)
    except InvalidVersion:
        return True


def torch_is(specifier: str) -> bool:
    return matches(version_of("torch"), specifier)


def mps_available() -> bool:
    """Whether torch and macOS offer MPS, judged without creating the Metal device.

    torch's `is_available()` creates it, and no process that is forked afterwards can use MPS.
    """
    mps = _backend()
    if mps is None or not mps.is_built():
        return mps_responds()
    macos = _system_macos() if sys.platform == "darwin" else None
    return macos is None or macos >= next(v for range_, v in _OLDEST_MACOS if torch_is(range_))


def mps_responds() -> bool:
    """Whether there is a GPU, which a virtual Mac may lack. This creates the Metal device."""
    mps = _backend()
    return mps is not None and bool(mps.is_available())


def is_cuda_build() -> bool:
    """Whether torch was built for CUDA. Asking for a device would start CUDA, which breaks forks."""
    return bool(getattr(sys.modules.get("torch.version"), "cuda", None))


def macos_at_least(major: int, minor: int = 0) -> bool:
    """Whether macOS is this new. torch is the last resort: 2.4 answers for 14.0 if asked of 15."""
    if not mps_available():
        return True
    if macos := _system_macos():
        return macos >= (major, minor)
    return bool(_backend().is_macos_or_newer(major, minor))


def macos_version() -> str | None:
    """The Mac's version or, without a Mac, the one that the device answers to."""
    if sys.platform == "darwin":
        import platform

        return platform.mac_ver()[0]
    if not mps_available():
        return None
    major = max((n for n in range(10, 100) if macos_at_least(n)), default=10)
    return f"{major}.{max((n for n in range(20) if macos_at_least(major, n)), default=0)}"


def is_simulated() -> bool:
    """Whether MPS is a simulation, ours or another, as it is anywhere but on macOS."""
    return sys.platform != "darwin" and mps_available()


def _system_macos() -> tuple[int, int] | None:
    """The system's version of macOS, if it says. To an old Intel Python, each from 11 is 10.16."""
    import platform

    return _release_from(platform.mac_ver)


@functools.cache  # on a Mac it parses a file
def _release_from(mac_ver: Callable[[], tuple[str, Any, str]]) -> tuple[int, int] | None:
    major, minor, *_ = (int(part or 0) for part in f"{mac_ver()[0]}.".split("."))
    return (major, minor) if major > 10 else None


def _backend() -> Any:
    return sys.modules.get("torch.backends.mps")
