"""Hide the stand-in for triton from torch, which would compile for it.

Python asks no finder for a module that has been imported, so the ways to import are wrapped.
"""

import builtins
import functools
import importlib.util
import sys
from typing import Any

from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function

_ONLY_IMPORT = ("importlib", "_frozen_importlib", "wrapt", "mpsshim", "_mpsshim_boot")


@functools.cache
def hide() -> None:
    edits = Edits("stand_ins")
    edits.stays = True
    edits.wrap(builtins, "__import__", _import)
    edits.wrap(importlib.util, "find_spec", _find_spec)


def is_torch_asking() -> bool:
    frame = sys._getframe()
    while frame.f_back and _package_of(frame.f_globals) in _ONLY_IMPORT:
        frame = frame.f_back
    return _package_of(frame.f_globals) == "torch"


def _import(load: Function, /, name: str, *args: Any, **kwargs: Any) -> Any:
    """A statement gives the importer's globals, its locals, the names to take, and the level."""
    is_absolute = len(args) == 4 and args[3] == 0
    if is_absolute and name.partition(".")[0] == "triton" and _package_of(args[0] or {}) == "torch":
        raise ModuleNotFoundError("No module named 'triton'", name="triton")
    return load(name, *args, **kwargs)


def _find_spec(find: Function, /, name: str, package: str | None = None) -> Any:
    return None if name == "triton" and is_torch_asking() else find(name, package)


def _package_of(names: dict[str, Any]) -> str:
    return str(names.get("__name__")).partition(".")[0]
