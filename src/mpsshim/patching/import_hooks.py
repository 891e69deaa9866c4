"""Call back when a module has been imported whole."""

import functools
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from mpsshim.base.locks import new_lock

Callback = Callable[[ModuleType], None]

_lock = new_lock()
_callbacks: dict[str, list[Callback]] = {}
_complete: dict[str, ModuleType] = {}


def watch(name: str, callback: Callback) -> Callable[[], None]:
    """Call back now if the module is loaded, or else when it is. Returns what ends the watch."""
    with _lock:
        first = name not in _callbacks
        _callbacks.setdefault(name, []).append(callback)
        module = _complete.get(name)
    if first:
        _hook(name)
    elif module is not None:
        callback(module)
    return functools.partial(_callbacks[name].remove, callback)


def loaded(name: str) -> ModuleType | None:
    """A watched module, once its import is done."""
    return _complete.get(name)


def exists(name: str) -> bool:
    """Whether a loaded package has this submodule. Nothing is imported to find out."""
    found, *parts = name.split(".")
    path = getattr(sys.modules.get(found), "__path__", ())
    for part in parts:
        found = f"{found}.{part}"
        if found in sys.modules:
            path = getattr(sys.modules[found], "__path__", ())
        elif spec := importlib.machinery.PathFinder.find_spec(part, list(path)):
            path = spec.submodule_search_locations or ()
        else:
            return False
    return True


def _hook(name: str) -> None:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False):  # wrapt would fire now, on a half-built module
        _wait_for(name, spec)
    else:
        wrapt.register_post_import_hook(functools.partial(_fire, name), name)


def _wait_for(name: str, spec: Any) -> None:
    """Wait for an import that is under way, at whose end Python clears `spec._initializing`."""

    def assign(self: Any, attribute: str, value: object) -> None:
        try:
            if attribute == "_initializing" and not value:
                object.__setattr__(self, "__class__", plain)
                wrapt.register_post_import_hook(functools.partial(_fire, name), name)
        finally:
            object.__setattr__(self, attribute, value)

    plain = type(spec)
    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": assign})
    if not spec._initializing and type(spec) is not plain:  # another thread has just finished it
        spec._initializing = False


def _fire(name: str, module: ModuleType) -> None:
    with _lock:
        _complete[name] = module
        callbacks = list(_callbacks[name])
    for callback in callbacks:
        callback(module)
