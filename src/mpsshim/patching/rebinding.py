"""Point the other names of a function at its wrapper, and back: re-exports and imported names."""

import contextlib
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

Name = tuple[dict[str, Any], str]  # a module's namespace, and a key in it

_FUNCTIONAL = "torch.nn.functional"  # of all torch's modules, the one that re-exports its functions
further_rebinders: list[Callable[[str, object, object], None]] = []  # called as (name, old, new)
_batch = threading.local()


class Importers:
    """The modules that may have done `from library import name` before a wrapper came."""

    @functools.cached_property
    def _namespaces(self) -> list[dict[str, Any]]:
        return [vars(module) for name, module in _modules() if name.partition(".")[0] != "torch"]

    @functools.cached_property
    def _held_ids(self) -> frozenset[int]:
        """The objects that they hold, which spares a search for most functions."""
        return frozenset(map(id, itertools.chain.from_iterable(map(dict.values, self._namespaces))))

    def names_of(self, function: object) -> list[Name]:
        if id(function) not in self._held_ids:
            return []
        holders = (n for n in self._namespaces if id(function) in map(id, n.values()))
        return [(n, key) for n in holders for key, value in n.copy().items() if value is function]


def importers() -> Importers:
    return getattr(_batch, "importers", None) or Importers()


@contextlib.contextmanager
def one_batch() -> Iterator[None]:
    """Let the edits that are made in a block share one search of the loaded modules."""
    outer = getattr(_batch, "importers", None)
    _batch.importers = Importers()
    try:
        yield
    finally:
        _batch.importers = outer


def rebind(owner: ModuleType, name: str, imported: list[Name], old: Any, new: Any) -> None:
    """Point a function's re-exports, and these imported names, at `new`."""
    package = owner.__name__.partition(".")[0]
    modules = _modules() if package != "torch" else [(_FUNCTIONAL, sys.modules[_FUNCTIONAL])]
    exported = [(vars(m), name) for n, m in modules if n.partition(".")[0] == package]
    for namespace, key in (*imported, *exported):
        if namespace.get(key) is old:
            namespace[key] = new
    # torch gives `__torch_function__` whatever the extension holds under this name.
    for further in further_rebinders:
        further(name, old, new)
    # Pickles, and a Python function's own call of `handle_torch_function`, look where it is defined.
    home = getattr(old, "__self__", None) or sys.modules.get(getattr(old, "__module__", None) or "")
    if isinstance(home, ModuleType) and vars(home).get(getattr(new, "__name__", "")) is old:
        setattr(home, new.__name__, new)


def _modules() -> list[tuple[str, ModuleType]]:
    """The loaded modules, except lazy ones, which a look inside would load."""
    return [item for item in sys.modules.copy().items() if type(item[1]) is ModuleType]
