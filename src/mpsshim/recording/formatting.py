"""Turn events into the lines and table cells that people read."""

import os

from mpsshim.recording.events import Event, Origin

HEADER = ("kind", "what", "names", "count", "size", "time", "line", "your line", "advice")
_ORIGINS: dict[Origin | None, str] = {
    None: "",
    "requested": ", asked for by the code",
    "data": ", came with the data",
}


def describe(event: Event) -> str:
    """An event on one line."""
    figures = ", ".join(filter(None, (f"{event.count}x", _size(event.bytes), _time(event.seconds))))
    names = f": {_names(event, 3)}" if event.names else ""
    advice = f"; {event.advice}" if event.advice else ""
    line = f"{place(event.site, event.user_site)}: {_what(event)}{names}"
    return " ".join(f"{line} [{event.patch}, {figures}]{advice}".splitlines())


def cells(event: Event) -> tuple[str, ...]:
    """An event as a row under `HEADER`."""
    return (
        event.kind,
        _what(event),
        _names(event, 8),
        str(event.count),
        _size(event.bytes),
        _time(event.seconds),
        short(event.site),
        short(event.user_site),
        event.advice or "",
    )


def place(site: str, user_site: str) -> str:
    """The user's line, and the library's if that is another."""
    return short(user_site) + (f" via {short(site)}" if site != user_site else "")


def short(site: str) -> str:
    """A path from its package or from the working folder."""
    if "site-packages" + os.sep in site:
        return site.rpartition("site-packages" + os.sep)[2]
    try:
        return site.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return site


def _what(event: Event) -> str:
    return event.what + _ORIGINS[event.origin]


def _names(event: Event, most: int) -> str:
    return ", ".join(event.names[:most]) + (", ..." if len(event.names) > most else "")


def _size(nbytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B" if nbytes else ""


def _time(seconds: float) -> str:
    if not seconds:
        return ""
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
