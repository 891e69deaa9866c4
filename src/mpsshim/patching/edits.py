"""The changes that one patch makes, each with its undo. A patch's `apply` is given one."""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import wrapt

from mpsshim.base.stderr import warn
from mpsshim.patching import facts, import_hooks, pause, proxies, rebinding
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
_layer_numbers = itertools.count()


class Edits:
    """Makes a patch's changes, and keeps what undoes them.

    `forced` is true when the patch is `on` rather than `auto`: version gates do not apply then.
    `late` is true when other code has run since the target was imported, and may hold its originals.
    `stays` is true for edits that go on working inside `mpsshim.disabled()`.
    """

    def __init__(self, name: str, forced: bool = False, late: bool = False, rank: int = 0) -> None:
        self.name, self.forced, self.late, self.rank = name, forced, late, rank
        self.stays = False
        self.parts: list[Edits] = []
        self._awaited: facts.Fact | None = None
        self._lost: list[str] = []
        self._undo: list[Callable[[], object]] = []
        self._open = True

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        """Undo every edit, the last first. An action that raises does not stop the others."""
        with facts.LOCK, contextlib.ExitStack() as stack:
            self._open = False
            actions, self._undo = self._undo, []
            for action in actions:
                stack.callback(action)

    def nested(self, name: str) -> "Edits":
        """Edits that can be undone by themselves, and are undone with these at the latest."""
        inner = Edits(f"{self.name}.{name}", self.forced, self.late, self.rank)
        inner.stays, inner._awaited = self.stays, self._awaited
        self.parts.append(inner)
        self.on_undo(inner.undo)
        return inner

    def when(self, fact: facts.Fact, install: Callable[["Edits"], object]) -> None:
        """Make further edits when a fact becomes true, or now if it is.

        The call that makes it true is the program's, so it goes on if they fail.
        """

        def later() -> None:
            self.late = True
            self._guarded("a late part", functools.partial(install, self))

        with facts.LOCK:
            if fact.holds:
                install(self)
            else:
                self.put(fact.waiting, later, None)

    def until(self, fact: facts.Fact, install: Callable[["Edits"], object]) -> None:
        """Make edits that come off when a fact becomes true; none if it is."""
        if not fact.holds:
            install(inner := self.nested("watch"))
            self.when(fact, lambda edits: inner.undo())

    def dormant_until(self, fact: facts.Fact) -> "Edits":
        """Edits whose wrappers wait for a fact. A function gets an empty handle meanwhile, since
        a program may store it where no rebinding reaches."""
        inner = self.nested("dormant")
        inner.name, inner._awaited = self.name, fact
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
        key, before = object(), vars(owner).get(name, pause.ABSENT)
        if self.stays:
            setattr(owner, name, value)
            self.on_undo(functools.partial(pause.assign, owner, name, before))
        else:
            pause.add(key, pause.Switch(owner, name, value, before))
            self.on_undo(functools.partial(pause.remove, key))

    def put(self, table: dict[Key, Value], key: Key, value: Value) -> None:
        """Add an entry to a table that does not have it."""
        self.on_undo(functools.partial(table.pop, key, None))
        table[key] = value

    def wrap(self, owner: Any, name: str, wrapper: Wrapper[Parameters, Result]) -> None:
        """Send calls of `owner.name` through `wrapper(original, *args, **kwargs)`.

        A method's `self` is the first of `args`. Re-exports of a library's function are rebound.
        """
        if not self._open:
            raise RuntimeError(f"the edits of {self.name} have been undone")
        key = f"{self.name} {next(_layer_numbers):012}"  # a second wrapper goes round the first
        layer = proxies.Layer(self.rank, key, wrapper, self.stays)
        if self._awaited is None or self._awaited.holds:
            return self._add(owner, name, layer)
        self._add(owner, name, layer._replace(wrapper=None))
        return self.when(self._awaited, lambda edits: edits._add(owner, name, layer))

    def _add(self, owner: Any, name: str, layer: proxies.Layer) -> None:
        known = _handles.get((id(owner), name))
        if known is not None and (
            layer.owner in known._self_layers  # dormant, wherever the program has put it since
            or wrapt.find_wrapper(getattr(owner, name), known) is not None
        ):
            handle = known  # another patch uses it, or it was left under someone else's wrapper
        else:
            handle = wrapt.wrap_object(owner, name, _handle_for, (known, owner, name))  # type: ignore[arg-type]
            proxies.hold(handle, True)
            if isinstance(owner, types.ModuleType):
                original = handle.__wrapped__
                if self.late:
                    handle._self_imported += rebinding.importers().names_of(original)
                rebinding.rebind(owner, name, handle._self_imported, original, handle)
        _handles[id(owner), name] = handle
        self.on_undo(functools.partial(_unwrap, owner, name, handle, layer.owner))
        proxies.add_layer(handle, layer)

    def wrap_if_present(self, owner: Any, name: str, wrapper: Wrapper[Parameters, Result]) -> None:
        """Wrap what only some releases have. `owner` may be None."""
        if hasattr(owner, name):
            self.wrap(owner, name, wrapper)

    def when_imported(self, module: str, apply: Callable[[types.ModuleType], None]) -> None:
        """Make further edits once an optional module is there. Its import goes on if they fail."""

        def guarded(loaded: types.ModuleType) -> None:
            self._guarded(module, functools.partial(apply, loaded))

        self.on_undo(import_hooks.watch(module, guarded))

    def _guarded(self, part: str, install: Callable[[], object]) -> None:
        try:
            with facts.LOCK:
                if self._open:
                    install()
        except Exception as error:
            self.lose(part, f"{type(error).__name__}: {error}")
            warn(f"{self.name} does not cover {part}: {type(error).__name__}: {error}")


def handle_of(owner: Any, name: str) -> Any:
    """The handle of a function that has been wrapped."""
    return _handles[id(owner), name]


def _handle_for(original: Any, known: Handle | None, owner: Any, name: str) -> Handle:
    if known is None or wrapt.unwrapped(known) is not wrapt.unwrapped(original):
        return proxies.new_handle(original, owner, name)
    known.__wrapped__ = original
    return known


def _unwrap(owner: Any, name: str, handle: Handle, layer: str) -> None:
    if proxies.remove_layer(handle, layer):
        return
    proxies.hold(handle, False)
    # Under another library's plain closure it cannot be removed, and stays as a pass-through.
    with contextlib.suppress(wrapt.WrapperNotOutermostError):
        wrapt.unwrap_object(owner, name, handle, missing_ok=True)
    if isinstance(owner, types.ModuleType):
        rebinding.rebind(owner, name, handle._self_imported, handle, handle.__wrapped__)
