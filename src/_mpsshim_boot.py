"""All that mpsshim runs at interpreter start: read two variables and wait for `import torch`.

It imports nothing that Python has not loaded already. It lies outside the package because
importing `mpsshim` activates the shim, and the simulator must be able to start without it. For
the same reason it holds the primitives with which every variable is read.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

SWITCHES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}

_warned: set[str] = set()
_shim_wanted = False
_simulator_tried = False


def read(name: str) -> str:
    """A variable's value without stray spaces and quotes; empty if it is unset."""
    return os.environ.get(name, "").strip(" \t\r\n\xa0'\"\u2018\u2019\u201c\u201d")


def switch(name: str) -> bool | None:
    """An on-or-off variable; None if it is unset or not understood."""
    value = read(name)
    if value and value.lower() not in SWITCHES:
        warn_of_value(name, value, SWITCHES)
    return SWITCHES.get(value.lower())


def nearest(word: str, choices: Iterable[str]) -> str:
    import difflib

    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]


def warn_of_value(name: str, value: str, choices: Iterable[str]) -> None:
    warn(
        f"{name}={value} is not understood and is ignored; did you mean "
        f"{nearest(value.lower(), choices)}? It takes: {', '.join(choices)}"
    )


def warn(message: str) -> None:
    """Warn once. It never raises, since it may run inside the user's import under `-W error`."""
    import warnings

    if message not in _warned:
        _warned.add(message)
        try:
            warnings.warn_explicit(f"mpsshim: {message}", UserWarning, "mpsshim", 0)
        except Exception:
            say(f"mpsshim: {message}")


def say(text: str) -> None:
    """Write a line to stderr, if there is one."""
    try:
        os.fstat(2)  # text buffered for a closed descriptor would change the exit status
        sys.stderr.write(text + "\n")
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):
        pass


def start(by_default: bool = False) -> None:
    """Start the simulator and the shim, as far as they are asked for, once torch is imported."""
    global _shim_wanted
    wanted = switch("MPSSHIM")
    _shim_wanted = _shim_wanted or (by_default if wanted is None else wanted)
    if not (_shim_wanted or switch("MPSSHIM_SIMULATE")):
        return
    if "torch" in sys.modules:
        _after_torch()
    elif _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def activate() -> None:
    """What `import mpsshim` does."""
    if switch("MPSSHIM") is False:
        start()
    else:
        from mpsshim.hooks import install

        install(before_torch_patches=_simulate)


def _after_torch() -> None:
    _simulate()
    if _shim_wanted:
        import mpsshim  # noqa: F401


def _simulate() -> None:
    global _simulator_tried
    if _simulator_tried or not switch("MPSSHIM_SIMULATE"):
        return
    _simulator_tried = True
    module = simulator()
    try:
        module.start(_simulated_macos())
    except module.SimulatorError as error:
        say(f"mpsshim: no simulated device: {error}")


def simulator() -> ModuleType:
    """`mpsshim.simulator`, loaded without its parent package."""
    name = "mpsshim.simulator"
    if name not in sys.modules:
        import importlib.util

        path = os.path.join(os.path.dirname(__file__), "mpsshim", "simulator", "__init__.py")
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _simulated_macos() -> tuple[int, int] | None:
    value = read("MPSSHIM_SIMULATE_MACOS")
    parts = value.lower().removeprefix("macos").strip().replace(",", ".").split(".")
    if all(part.isdecimal() for part in parts):
        return int(parts[0]), int(parts[1]) if parts[1:] else 0
    if value:
        warn(f"MPSSHIM_SIMULATE_MACOS={value} is ignored; it takes a version such as 14 or 15.1")
    return None


class _Finder:
    """Gives torch's spec a loader that tells us when the import is done."""

    busy = False  # finders run under the interpreter's import lock

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self.busy or name in sys.modules:
            return None
        import importlib.util

        self.busy = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.busy = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        if module.__spec__.loader is self:
            module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _after_torch()


_finder = _Finder()
