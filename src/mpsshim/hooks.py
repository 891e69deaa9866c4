"""Decide each patch's state, and apply or undo it as modules load and the user asks."""

import contextlib
import dataclasses
import functools
import gc
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType

from _mpsshim_boot import nearest, say, warn

from . import attribution, environment, hints, imports, registry, settings, shutdown
from .edits import Edits
from .exceptions import StrictError
from .registry import Patch, State, Status
from .tables import StatusTable


@dataclasses.dataclass
class _Slot:
    """One patch in this process."""

    patch: Patch
    asked: str | None = None  # the mode that enable() or disable() chose
    late: bool = False
    edits: Edits | None = None
    failure: str = ""
    status: Status | None = None

    @property
    def mode(self) -> str:
        return self.asked or settings.mode(self.patch.name) or self.patch.default


_lock = threading.RLock()
_slots: dict[str, _Slot] = {}
_installed = False
_suspended = 0


def install(before_torch_patches: Callable[[], None]) -> None:
    """Watch for every patch's target. A second call does nothing."""
    global _installed
    if _installed:
        return
    _installed = True
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_renew_lock)
    slots = _all_slots()
    settings.check(slots)
    shutdown.install()
    for slot in slots.values():
        # While torch is being imported, nobody can have taken a function from it.
        spec = getattr(sys.modules.get(slot.patch.target), "__spec__", None)
        slot.late = spec is not None and not getattr(spec, "_initializing", False)

    def torch_imported(torch: ModuleType) -> None:
        before_torch_patches()
        hints.install(_switched_off)
        _imported(torch)

    imports.watch("torch", torch_imported)
    names = {name for slot in slots.values() for name in (slot.patch.package, slot.patch.target)}
    for name in sorted(names - {"torch"}):
        imports.watch(name, _imported)
    _report_failures([f"{name}: {why}" for name, why in registry.discover()[1].items()])


def status() -> StatusTable:
    """Each patch's state and the reason for it, by name."""
    table = StatusTable({n: slot.status or _decide(slot) for n, slot in _all_slots().items()})
    for name, why in registry.discover()[1].items():
        table[name] = Status(name, State.FAILED, why)
    return table


def enable(*names: str) -> None:
    """Turn these patches on or, with no names, all that the settings select."""
    for slot in _named(names):
        slot.asked, slot.failure = "on" if names else None, ""
    _reconcile()


def disable(*names: str) -> None:
    """Undo these patches or, with no names, all of them."""
    for slot in _named(names):
        slot.asked = "off"
    _reconcile()


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Undo every patch, for the whole process, until the block ends."""
    global _suspended
    with _lock:
        _suspended += 1
    try:
        _reconcile()
        yield
    finally:
        with _lock:
            _suspended -= 1
        _reconcile()


def _all_slots() -> dict[str, _Slot]:
    if not _slots:
        _slots.update({name: _Slot(patch) for name, patch in registry.discover()[0].items()})
    return _slots


def _named(names: tuple[str, ...]) -> list[_Slot]:
    slots = _all_slots()
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"patches are named by strings, one an argument, not by {name!r}")
        if name not in slots:
            raise ValueError(f"no patch is called {name!r}; did you mean {nearest(name, slots)!r}?")
    return [slots[name] for name in names or slots]


def _switched_off() -> list[Patch]:
    """The patches that a user could turn on, for the hints."""
    return [s.patch for s in _slots.values() if s.mode == "off" and not settings.all_off()]


def _imported(module: ModuleType) -> None:
    """A reloaded module has new functions, so its patches start afresh."""
    with _lock:
        for slot in _slots.values():
            if slot.patch.target == module.__name__:
                slot.failure = ""
                _undo(slot)
    _reconcile()


def _decide(slot: _Slot) -> Status:
    """The state that a patch should be in, as far as that is known without loading its code."""
    patch, mode = slot.patch, slot.mode
    result = functools.partial(Status, patch.name)
    variable = settings.variable_of(patch.name)
    if settings.all_off():
        return result(State.DISABLED, "MPSSHIM=0")
    if _suspended:
        return result(State.DISABLED, "inside mpsshim.disabled()")
    if slot.asked == "off":
        return result(State.DISABLED, "turned off by mpsshim.disable()")
    if mode == "off":
        why = f"{variable}=off" if settings.mode(patch.name) else f"off unless {variable}=1"
        return result(State.DISABLED, why)
    if slot.failure:
        return result(State.FAILED, slot.failure)
    if not imports.loaded("torch"):
        return result(State.PENDING, f"waiting for import {patch.target}")
    if mode == "auto" and not environment.mps_available():
        return result(State.NOT_NEEDED, "no MPS device")
    if not imports.loaded(patch.target):
        if imports.loaded(patch.package) and not imports.exists(patch.target):
            return result(State.NOT_NEEDED, f"this {patch.package} has no {patch.target}")
        return result(State.PENDING, f"waiting for import {patch.target}")
    if mode == "auto" and patch.versions:
        version = environment.version_of(patch.package)
        if not environment.matches(version, patch.versions):
            why = f"only {patch.package}{patch.versions} needs it, and this is {version}"
            return result(State.NOT_NEEDED, why)
    return result(State.APPLIED, "MPS is available" if mode == "auto" else "turned on")


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Patching would otherwise set off a full pass over torch's objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def _reconcile() -> None:
    """Bring every patch into the state that it should be in."""
    failures = []
    for slot in _slots.values():
        try:
            _update(slot)
        except Exception as error:
            slot.failure = f"{type(error).__name__}: {error}"
            _set(slot, Status(slot.patch.name, State.FAILED, slot.failure))
            failures.append(f"{slot.patch.name}: {slot.failure}")
    _report_failures(failures)


def _update(slot: _Slot) -> None:
    if _decide(slot).state is State.APPLIED:
        # Outside the lock: a thread that holds an import lock may be waiting for ours.
        importlib.import_module(slot.patch.code)
    with _lock:
        wanted = _decide(slot)
        if wanted.state is not State.APPLIED:
            _undo(slot)
        elif slot.edits is None:
            code = importlib.import_module(slot.patch.code)
            if why := hasattr(code, "unneeded") and code.unneeded():
                wanted = Status(slot.patch.name, State.NOT_NEEDED, why)
            else:
                _apply(slot, code)
        _set(slot, wanted)


def _apply(slot: _Slot, code: ModuleType) -> None:
    name = slot.patch.name
    edits = Edits(name, forced=settings.mode(name) == "on", late=slot.late)
    try:
        attribution.install(edits)
        code.apply(edits)
    except BaseException:
        edits.undo()
        raise
    slot.edits = edits


def _undo(slot: _Slot) -> None:
    if slot.edits is not None:
        slot.edits.undo()
        slot.edits = None


def _set(slot: _Slot, new: Status) -> None:
    changed = slot.status is None or slot.status.state is not new.state
    slot.status = new
    if changed and new.state is not State.PENDING and settings.log_level() == "verbose":
        say(f"mpsshim: {new.name} {new.state}: {new.reason}")


def _report_failures(failures: list[str]) -> None:
    if failures and settings.strict("patches"):
        raise StrictError(f"MPSSHIM_STRICT=patches, and a patch failed: {'; '.join(failures)}")
    for failure in failures:
        warn(f"a patch failed and is left off: {failure}")


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()
