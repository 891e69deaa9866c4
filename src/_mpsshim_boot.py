"""All that mpsshim runs at interpreter start: read two variables and wait for `import torch`.

It lies outside the package because importing `mpsshim` activates the shim and loads wrapt, which
a program that never uses torch must not pay for.

PYTEST_DONT_REWRITE, or pytest warns that a part of a plugin's package was imported before it.
"""

from __future__ import annotations

import sys

from _mpsshim_env import CUDA_ONLY, switch, warn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

_shim_wanted = False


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


def _after_torch() -> None:
    if switch("MPSSHIM_SIMULATE"):
        import mpsshim_simulator

        mpsshim_simulator.start_if_asked()
        # So that `from mpsshim.simulator import fault` leaves the shim off.
        sys.modules.setdefault("mpsshim.simulator", mpsshim_simulator)
    _start_shim()


def _start_shim() -> None:
    if _shim_wanted:
        try:
            import mpsshim  # noqa: F401
        except ImportError as error:  # a dependency is absent or too old; the program needs none
            warn(f"the shim is off, because it cannot be imported: {error}")


class _Finder:
    """Gives torch's spec a loader that tells us when the import is done.

    A package for CUDA may be imported before torch, and needs the shim for its stand-in or its hint.
    """

    busy = False  # finders run under the interpreter's import lock

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" and name not in CUDA_ONLY:
            return None
        if self.busy or name in sys.modules or "torch" in sys.modules:
            return None
        import importlib.util

        self.busy = True
        try:
            spec = importlib.util.find_spec(name)
            if spec is None and name != "torch":
                _start_shim()
                spec = importlib.util.find_spec(name)
        finally:
            self.busy = False
        if name == "torch" and spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Runs torch's own loader, then starts what was asked for."""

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
