"""Turn events into the lines and table cells that people read."""

import os

from mpsshim.base import shell
from mpsshim.recording import messages
from mpsshim.recording.events import Event, Origin

REPRODUCTION = " (reproduction: "  # ends a finding's advice, with a path and a bracket
HEADER = ("message", "what", "names", "count", "size", "time", "line", "your line", "advice")
_ORIGINS: dict[Origin | None, str] = {
    None: "",
    "requested": ", asked for by the code",
    "data": ", came with the data",
}


def describe(event: Event) -> str:
    """An event on one line, with all its figures."""
    figures = (f"{event.count}x", _size(event.bytes), duration(event.seconds))
    advice = f"; {event.advice}" if event.advice else ""
    line = f"{_line(event)} [{event.patch}, {', '.join(filter(None, figures))}]{advice}"
    return " ".join(line.splitlines())


def plain(event: Event) -> str:
    """An event for the summary, which gives the advice apart."""
    count = f" ({times(event.count)})" if event.count > 1 else ""
    return f"{_line(event)}{count}{split_advice(event)[1]}"


def split_advice(event: Event) -> tuple[str, str]:
    """What to do, and the words that point to a reproduction."""
    advice, marker, path = (event.advice or "").partition(REPRODUCTION)
    return advice, marker + path


def printable(line: str) -> str:
    """Escape the line breaks and terminal codes that a user's names may hold."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


def times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def cells(event: Event) -> tuple[str, ...]:
    """An event as a row under `HEADER`."""
    return (
        messages.name_of(event),
        _what(event),
        _names(event, 8),
        str(event.count),
        _size(event.bytes),
        duration(event.seconds),
        short(event.site),
        short(event.user_site),
        event.advice or "",
    )


def place(site: str, user_site: str) -> str:
    """The user's line, and the library's if that is another."""
    return short(user_site) + (f" via {short(site)}" if site != user_site else "")


def whole(site: str) -> str:
    """A notebook's cell, or else the path as it is."""
    file, _, line = site.rpartition(":")
    return f"cell {cell}, line {line}" if (cell := shell.cell_of(file)) else site


def short(site: str) -> str:
    """A notebook's cell, or a path from its package or from the working folder."""
    site = whole(site)
    if "site-packages" + os.sep in site:
        return site.rpartition("site-packages" + os.sep)[2]
    try:
        return site.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return site


def _line(event: Event) -> str:
    names = f": {_names(event, 3)}" if event.names else ""
    return f"{place(event.site, event.user_site)}: {_what(event)}{names}"


def _what(event: Event) -> str:
    return event.what + _ORIGINS[event.origin]


def _names(event: Event, most: int) -> str:
    return ", ".join(event.names[:most]) + (", ..." if len(event.names) > most else "")


def _size(nbytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B" if nbytes else ""


def duration(seconds: float) -> str:
    if not seconds:
        return ""
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
