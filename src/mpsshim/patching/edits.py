"""The changes that one patch makes, each with its undo. A patch's `apply` is given one."""

import contextlib
import functools
import itertools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

import wrapt

from mpsshim.base.stderr import warn
from mpsshim.patching import import_hooks, proxies
from mpsshim.patching.proxies import Handle
from mpsshim.recording import events

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Key = TypeVar("Key")
Value = TypeVar("Value")
# Takes the original, and then the original's own arguments.
Wrapper = Callable[Concatenate[Callable[Parameters, Result], Parameters], Result]

# Handles are reused, so that a name imported from a patched module works after a disable and enable.
_handles: dict[tuple[int, str], Handle] = {}
# By handle, the namespaces that imported the original by name; each is kept under its id.
_adopted: dict[int, dict[int, dict[str, Any]]] = {}
_layer_numbers = itertools.count()
further_rebinders: list[Callable[[str, object, object], None]] = []  # called as (name, old, new)
_batch = threading.local()


class Edits:
    """Makes a patch's changes, and keeps what undoes them.

    `forced` is true when the patch is `on` rather than `auto`: version gates do not apply then.
    `late` is true when other code has run since the target was imported, and may hold its originals.
    """

    def __init__(self, name: str, forced: bool = False, late: bool = False, rank: int = 0) -> None:
        self.name, self.forced, self.late, self.rank = name, forced, late, rank
        self.parts: list[Edits] = []
        self._lost: list[str] = []
        self._undo: list[Callable[[], object]] = []
        self._open = True

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        """Undo every edit, the last first. An action that raises does not stop the others."""
        self._open = False
        actions, self._undo = self._undo, []
        with contextlib.ExitStack() as stack:
            for action in actions:
                stack.callback(action)

    def nested(self, name: str) -> "Edits":
        """Edits that can be undone by themselves, and are undone with these at the latest."""
        inner = Edits(f"{self.name}.{name}", self.forced, self.late, self.rank)
        self.parts.append(inner)
        self.on_undo(inner.undo)
        return inner

    def optional(self, part: str, install: Callable[["Edits"], object]) -> None:
        """Make edits that the patch can do without. If they fail, `status()` says so."""
        inner = self.nested(part)
        try:
            install(inner)
        except Exception as error:
            inner.undo()
            self.lose(part, f"{type(error).__name__}: {error}")

    def lose(self, part: str, why: str) -> None:
        """Note that the patch goes without one of its parts."""
        self._lost.append(f"{part} ({why})")

    def lost_parts(self) -> list[str]:
        inner = (lost for part in self.parts for lost in part.lost_parts())
        return list(dict.fromkeys((*self._lost, *inner)))

    def record(self, kind: events.Kind, what: str, **details: Any) -> None:
        """Count one change that this patch made as the program ran; see `events.record`."""
        events.record(self.name.partition(".")[0], kind, what, **details)

    def set(self, owner: Any, name: str, value: object) -> None:
        """Set an attribute of a module or class."""
        if name in vars(owner):
            self.on_undo(functools.partial(setattr, owner, name, vars(owner)[name]))
        else:
            self.on_undo(functools.partial(delattr, owner, name))
        setattr(owner, name, value)

    def put(self, table: dict[Key, Value], key: Key, value: Value) -> None:
        """Add an entry to a table that does not have it."""
        self.on_undo(functools.partial(table.pop, key, None))
        table[key] = value

    def wrap(self, owner: Any, name: str, wrapper: Wrapper[Parameters, Result]) -> None:
        """Send calls of `owner.name` through `wrapper(original, *args, **kwargs)`.

        A method's `self` is the first of `args`. Re-exports of a library's function are rebound.
        """
        key = (id(owner), name)
        known = _handles.get(key)
        if known is not None and wrapt.find_wrapper(getattr(owner, name), known) is not None:
            handle = known  # another patch uses it, or it was left under someone else's wrapper
        else:
            handle = wrapt.wrap_object(owner, name, _handle_for, (known, owner, name))  # type: ignore[arg-type]
        _handles[key] = handle
        layer = f"{self.name} {next(_layer_numbers):012}"  # a second wrapper goes round the first
        self.on_undo(functools.partial(_unwrap, owner, name, handle, layer))
        proxies.add_layer(handle, proxies.Layer(self.rank, layer, wrapper))
        if isinstance(owner, types.ModuleType):
            original = handle.__wrapped__
            if self.late and id(original) in self._importers.held_ids:
                _adopted.setdefault(id(handle), {}).update(
                    {
                        id(names): names
                        for names in self._importers.namespaces
                        if names.get(name) is original
                    }
                )
            _rebind(owner, name, handle, original, handle)

    @functools.cached_property
    def _importers(self) -> "_Importers":
        return getattr(_batch, "importers", None) or _Importers()

    def wrap_if_present(self, owner: Any, name: str, wrapper: Wrapper[Parameters, Result]) -> None:
        """Wrap what only some releases have. `owner` may be None."""
        if hasattr(owner, name):
            self.wrap(owner, name, wrapper)

    def when_imported(self, module: str, apply: Callable[[types.ModuleType], None]) -> None:
        """Make further edits once an optional module is there. Its import goes on if they fail."""

        def guarded(loaded: types.ModuleType) -> None:
            try:
                if self._open:
                    apply(loaded)
            except Exception as error:
                self.lose(module, f"{type(error).__name__}: {error}")
                warn(f"{self.name} does not cover {module}: {type(error).__name__}: {error}")

        self.on_undo(import_hooks.watch(module, guarded))


class _Importers:
    """The modules that may have done `from library import name` before a patch came."""

    @functools.cached_property
    def namespaces(self) -> list[dict[str, Any]]:
        return [vars(module) for name, module in _modules() if name.partition(".")[0] != "torch"]

    @functools.cached_property
    def held_ids(self) -> frozenset[int]:
        """The objects that they hold, which spares a search for most functions."""
        return frozenset(map(id, itertools.chain.from_iterable(map(dict.values, self.namespaces))))


@contextlib.contextmanager
def one_batch() -> Iterator[None]:
    """Let the edits that are made in a block share one search of the loaded modules."""
    outer = getattr(_batch, "importers", None)
    _batch.importers = _Importers()
    try:
        yield
    finally:
        _batch.importers = outer


def _handle_for(original: Any, known: Handle | None, owner: Any, name: str) -> Handle:
    if known is None or wrapt.unwrapped(known) is not wrapt.unwrapped(original):
        return proxies.new_handle(original, owner, name)
    known.__wrapped__ = original
    return known


def _unwrap(owner: Any, name: str, handle: Handle, layer: str) -> None:
    if proxies.remove_layer(handle, layer):
        return
    # Under another library's plain closure it cannot be removed, and stays as a pass-through.
    with contextlib.suppress(wrapt.WrapperNotOutermostError):
        wrapt.unwrap_object(owner, name, handle, missing_ok=True)
    if isinstance(owner, types.ModuleType):
        _rebind(owner, name, handle, handle, handle.__wrapped__)


def _rebind(owner: types.ModuleType, name: str, handle: Handle, old: Any, new: Any) -> None:
    """Point a function's re-exports, and names imported from its module, at `new`."""
    namespaces = list(_adopted.get(id(handle), {}).values())
    package = owner.__name__.partition(".")[0]
    if package != "torch":
        namespaces += [vars(m) for n, m in _modules() if n.partition(".")[0] == package]
    for namespace in namespaces:
        if namespace.get(name) is old:
            namespace[name] = new
    # torch gives `__torch_function__` whatever the extension holds under this name.
    for rebind in further_rebinders:
        rebind(name, old, new)
    # Pickles, and a Python function's own call of `handle_torch_function`, look where it is defined.
    home = getattr(old, "__self__", None) or sys.modules.get(getattr(old, "__module__", None) or "")
    if isinstance(home, types.ModuleType) and vars(home).get(new.__name__) is old:
        setattr(home, new.__name__, new)


def _modules() -> list[tuple[str, types.ModuleType]]:
    """The loaded modules, except lazy ones, which a look inside would load."""
    return [item for item in sys.modules.copy().items() if type(item[1]) is types.ModuleType]
