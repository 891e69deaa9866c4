"""Decide each patch's state, and apply or undo it as modules load and the user asks."""

import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType

from mpsshim.base import settings, versions
from mpsshim.base.exceptions import StrictError
from mpsshim.base.settings import Mode
from mpsshim.base.stderr import nearest, say, warn
from mpsshim.patching import collector, import_hooks, pause, warning_frames, yaml_dumps
from mpsshim.patching.edits import Edits
from mpsshim.patching.facts import LOCK
from mpsshim.patching.patch import Patch, State, Status, StatusTable
from mpsshim.patching.rebinding import one_batch
from mpsshim.patching.shared_edits import shared
from mpsshim.recording import events
from mpsshim.runtime import discovery, need


@dataclasses.dataclass
class _Slot:
    """One patch in this process."""

    patch: Patch
    rank: int  # its wrappers go round those of a lower rank, whichever was applied first
    asked: Mode | None = None  # what enable() or disable() chose
    imposed: Mode | None = None  # what a role of `compare` needs, whatever the program asks
    late: bool = False  # whether other code may have taken functions from its target
    edits: Edits | None = None
    failure: str = ""
    status: Status | None = None

    @property
    def mode(self) -> Mode:
        return self.imposed or self.asked or settings.mode(self.patch.name) or self.patch.default

    @property
    def can_pause(self) -> bool:
        """Another package's patch may make changes that only its undo takes back."""
        return self.patch.code.startswith("mpsshim.")


_PAUSED = "inside mpsshim.disabled()"
_suspended = 0


def install() -> None:
    """Watch for every patch's target."""
    slots = _slots()
    settings.check(slots)
    for slot in slots.values():
        # While a module is being imported, nobody can have taken a function from it.
        spec = getattr(sys.modules.get(slot.patch.target), "__spec__", None)
        slot.late = spec is not None and not getattr(spec, "_initializing", False)
    names = {name for slot in slots.values() for name in (slot.patch.package, slot.patch.target)}
    for name in ("torch", *sorted(names - {"torch"})):
        import_hooks.watch(name, lambda module: reconcile())
    _report_failures([f"{name}: {why}" for name, why in discovery.discover().broken.items()])


def status() -> StatusTable:
    """Each patch's state and the reason for it, by name."""
    table = StatusTable({name: _status_of(slot) for name, slot in _slots().items()})
    for name, why in discovery.discover().broken.items():
        table[name] = Status(name, State.FAILED, why)
    return table


def enable(*names: str) -> None:
    """Turn these patches `on`, as their variables would; with no names, obey the settings."""
    for slot in _named(names):
        slot.asked, slot.failure = "on" if names else None, ""
    reconcile()


def disable(*names: str) -> None:
    """Undo these patches or, with no names, all of them."""
    for slot in _named(names):
        slot.asked = "off"
    reconcile()


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Pause every patch, for the whole process, until the block ends. Hosted tensors still work."""
    try:
        _suspend(1)
        yield
    finally:
        _suspend(-1)


def _suspend(change: int) -> None:
    global _suspended
    with LOCK:
        _suspended += change
        pause.turn(_suspended > 0)
    if not all(slot.can_pause for slot in _slots().values()):
        reconcile()


@contextlib.contextmanager
def imposed(modes: dict[str, Mode]) -> Iterator[None]:
    """Hold these patches, and no others, in these modes. Then put every patch back as it was."""
    before = [(slot, slot.imposed, slot.asked) for slot in _slots().values()]
    try:
        for name, slot in _slots().items():
            slot.imposed = modes.get(name)
        reconcile()
        yield
    finally:
        for slot, mode, asked in before:
            slot.imposed, slot.asked = mode, asked
        reconcile()


def switched_off() -> list[Patch]:
    """The patches that a user could turn on, for the hints."""
    return [s.patch for s in _slots().values() if s.mode == "off" and not settings.all_off()]


@collector.paused()
@one_batch()
def reconcile() -> None:
    """Bring every patch into the state that it should be in."""
    failures = []
    for slot in _slots().values():
        try:
            _update(slot)
        except Exception as error:
            slot.failure = f"{type(error).__name__}: {error}"
            _set(slot, Status(slot.patch.name, State.FAILED, slot.failure))
            failures.append(f"{slot.patch.name}: {slot.failure}")
        slot.late |= import_hooks.loaded(slot.patch.target) is not None
    _report_failures(failures)


@functools.cache
def _slots() -> dict[str, _Slot]:
    patches = discovery.discover().patches.values()
    return {patch.name: _Slot(patch, rank) for rank, patch in enumerate(patches, start=1)}


def _named(names: tuple[str, ...]) -> list[_Slot]:
    slots = _slots()
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"patches are named by strings, one an argument, not by {name!r}")
        if name not in slots:
            raise ValueError(f"no patch is called {name!r}; did you mean {nearest(name, slots)!r}?")
    return [slots[name] for name in names or slots]


@shared
def _follow_reloads(edits: Edits) -> None:
    edits.late = True  # IPython's autoreload has imported the function by name
    edits.wrap(importlib, "reload", _reload)


def _reload(reload: Callable[[ModuleType], ModuleType], /, module: ModuleType) -> ModuleType:
    """Apply a library's patches afresh, since a reloaded module has new functions."""
    reloaded = reload(module)
    with LOCK:
        for slot in _slots().values():
            if slot.patch.target == module.__name__:
                _undo(slot)
    reconcile()
    return reloaded


def _status_of(slot: _Slot) -> Status:
    """The state, with a note of any part that could not be applied."""
    if _suspended and not settings.all_off():
        return Status(slot.patch.name, State.DISABLED, _PAUSED)
    name, state, reason = slot.status or _decide(slot)
    if slot.edits is not None:
        notes = [f"without {part}" for part in slot.edits.lost_parts()]
        reason = "; ".join(filter(None, (reason, *notes, need.untested(slot.patch))))
    return Status(name, state, reason)


def _decide(slot: _Slot) -> Status:
    """The state that a patch should be in, as far as that is known without loading its code."""
    patch, mode = slot.patch, slot.mode
    result = functools.partial(Status, patch.name)
    variable = settings.variable_of(patch.name)
    if settings.all_off():
        return result(State.DISABLED, "MPSSHIM=0")
    if _suspended and not slot.can_pause:
        return result(State.DISABLED, _PAUSED)
    if (slot.imposed or slot.asked) == "off":
        return result(State.DISABLED, "turned off by mpsshim.disable()")
    if mode == "off":
        why = f"{variable}=off" if settings.mode(patch.name) else f"off unless {variable}=1"
        return result(State.DISABLED, why)
    if slot.failure:
        return result(State.FAILED, slot.failure)
    if not import_hooks.loaded("torch"):
        return result(State.PENDING, f"waiting for import {patch.target}")
    if mode == "auto" and not versions.mps_available():  # no need to wait for the target
        return result(State.NOT_NEEDED, "no MPS device")
    if not import_hooks.loaded(patch.target):
        if import_hooks.loaded(patch.package) and not import_hooks.exists(patch.target):
            return result(State.NOT_NEEDED, f"this {patch.package} has no {patch.target}")
        return result(State.PENDING, f"waiting for import {patch.target}")
    if patch.landmark and not import_hooks.exists(patch.landmark):
        return result(State.NOT_NEEDED, f"this {patch.package} has no {patch.landmark}")
    if mode == "auto" and (reason := need.why_not_needed(patch)):
        return result(State.NOT_NEEDED, reason)
    return result(State.APPLIED, "MPS is available" if mode == "auto" else "turned on")


def _update(slot: _Slot) -> None:
    if _decide(slot).state is State.APPLIED:
        # Outside the lock: a thread that holds an import lock may be waiting for ours.
        importlib.import_module(slot.patch.code)
    with LOCK:
        wanted = _decide(slot)
        is_stale = slot.edits is not None and slot.edits.forced != (slot.mode == "on")
        if wanted.state is not State.APPLIED or is_stale:
            _undo(slot)
        if wanted.state is State.APPLIED and slot.edits is None:
            code = importlib.import_module(slot.patch.code)
            if why := hasattr(code, "unneeded") and code.unneeded():
                wanted = Status(slot.patch.name, State.NOT_NEEDED, why)
            else:
                _apply(slot, code)
        _set(slot, wanted)


def _apply(slot: _Slot, code: ModuleType) -> None:
    edits = Edits(slot.patch.name, forced=slot.mode == "on", rank=slot.rank)
    try:
        warning_frames.install(edits)
        yaml_dumps.install(edits)
        if slot.patch.package != "torch":
            _follow_reloads(edits)
        edits.late = slot.late
        code.apply(edits)
    except BaseException:
        edits.undo()
        raise
    slot.edits = edits


def _undo(slot: _Slot) -> None:
    if slot.edits is not None:
        edits, slot.edits = slot.edits, None
        edits.undo()


def _set(slot: _Slot, new: Status) -> None:
    changed = slot.status is None or slot.status.state is not new.state
    slot.status = new
    if changed and new.state is not State.PENDING and settings.log_level() == "verbose":
        say(f"mpsshim: {new.name} {new.state}: {new.reason}")


def _report_failures(failures: list[str]) -> None:
    if failures and settings.strict("patches"):
        raise StrictError(f"MPSSHIM_STRICT=patches, and a patch failed: {'; '.join(failures)}")
    for failure in failures:
        what = f"a patch failed and is left off: {failure}"
        warn(what)
        events.record("mpsshim", "note", what, message="patch-failed")
