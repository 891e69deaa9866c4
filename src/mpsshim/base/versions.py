"""Versions of torch, macOS and libraries, read without importing anything that is not loaded."""

import functools
import sys
from typing import Any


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
    mps = _backend()
    return mps is not None and bool(mps.is_available())


def is_cuda_build() -> bool:
    """Asks the build: asking for a device would initialise CUDA, which forks do not survive."""
    return bool(getattr(sys.modules.get("torch.version"), "cuda", None))


def macos_at_least(major: int, minor: int = 0) -> bool:
    """Whether macOS is this new, according to torch, which chooses its kernels by the answer."""
    return not mps_available() or bool(_backend().is_macos_or_newer(major, minor))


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
    """MPS anywhere but on macOS is a simulation, ours or another."""
    return sys.platform != "darwin" and mps_available()


def _backend() -> Any:
    return sys.modules.get("torch.backends.mps")
