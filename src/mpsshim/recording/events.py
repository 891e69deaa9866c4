"""What was changed, counted by call site. Memory grows with call sites, never with steps."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal, Protocol

from mpsshim.base import locks, settings
from mpsshim.base.stderr import say
from mpsshim.recording import callsites

# A note is no change, only a fact for the summary. The table and the JSON report leave notes out.
Kind = Literal["narrowed", "cpu", "workaround", "moved", "finding", "note"]
Origin = Literal["requested", "data"]  # of a dtype: the code named it, or it came with the data

MAX_NAMES = 50


@dataclasses.dataclass
class Event:
    """One kind of change at one call site. The JSON report has all these fields but the last."""

    patch: str
    kind: Kind
    what: str
    origin: Origin | None
    site: str
    user_site: str
    advice: str | None = None
    names: list[str] = dataclasses.field(default_factory=list)
    count: int = 0
    bytes: int = 0
    seconds: float = 0.0
    message: str | None = None  # its name in `messages`, if its kind does not tell

    def add(self, other: "Event") -> None:
        self.count += other.count
        self.bytes += other.bytes
        self.seconds += other.seconds
        self.names = list(dict.fromkeys(self.names + other.names))[:MAX_NAMES]


class Mirror(Protocol):
    """Keeps a copy of the events where other processes can read it."""

    def save(self, event: Event, new_name: str | None) -> None: ...

    def clear(self) -> None: ...


class _ThreadState(threading.local):
    is_muted = False


_thread = _ThreadState()
_lock = locks.new_lock()
_events: dict[tuple[Any, ...], Event] = {}
mirror: Mirror | None = None


def record(
    patch: str,
    kind: Kind,
    what: str,
    *,
    nbytes: int = 0,
    seconds: float = 0.0,
    name: str | None = None,
    origin: Origin | None = None,
    advice: str | None = None,
    message: str | None = None,
    sites: callsites.Sites | None = None,
) -> Event:
    """Count one change at `sites`, or else the caller's line. `what` must not vary from step to step."""
    if _thread.is_muted:
        return Event(patch, kind, what, origin, "", "")
    sites = sites or callsites.locate()
    key = (patch, kind, what, origin, sites)
    new, new_name = False, None
    with _lock:
        event = _events.get(key)
        if event is None:
            site, user_site = (f"{file}:{line}" for file, line in sites)
            event = Event(patch, kind, what, origin, site, user_site, advice, message=message)
            _events[key], new = event, kind != "note"
        event.count += 1
        event.bytes += nbytes
        event.seconds += seconds
        if name and len(event.names) < MAX_NAMES and name not in event.names:
            event.names.append(name)
            new_name = name
        if mirror is not None:
            mirror.save(event, new_name)
    if new and settings.log_level() == "verbose":
        say(f"mpsshim: {patch}: {what}{f' ({name})' if name else ''} at {event.site}")
    return event


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Count nothing in this thread: the calls are a check's, and not the program's."""
    before, _thread.is_muted = _thread.is_muted, True
    try:
        yield
    finally:
        _thread.is_muted = before


def update_mirror(*changed: Event) -> None:
    """Pass on totals that a caller has changed in an event that `record` returned; by default all."""
    with _lock:
        if mirror is not None:
            for event in changed or _events.values():
                mirror.save(event, None)


on_clear: list[Callable[[], None]] = []  # for those who keep an event, or remember having spoken


def snapshot() -> list[Event]:
    """Copies of this process's changes."""
    return [event for event in _copies() if event.kind != "note"]


def notes() -> list[Event]:
    return [event for event in _copies() if event.kind == "note"]


def _copies() -> list[Event]:
    with _lock:
        return [dataclasses.replace(e, names=list(e.names)) for e in _events.values()]


def clear() -> None:
    for action in on_clear:
        action()
    with _lock:
        _events.clear()
        if mirror is not None:
            mirror.clear()


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Count a block's events by themselves, and forget them at its end."""
    global _events, mirror
    kept, _events, mirror = (_events, mirror), {}, None
    clear()
    try:
        yield
    finally:
        clear()
        _events, mirror = kept


def _after_fork() -> None:
    """Start a forked child with no events, and without its parent's mirror."""
    global mirror
    mirror = None
    clear()


locks.after_fork(_after_fork)
