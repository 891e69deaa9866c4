"""The report: the events so far as a table, a short summary or JSON."""

import dataclasses
import os
import sys
from typing import Any

from . import environment, events, family, registry, tables
from .events import Event
from .version import __version__

FORMAT_VERSION = 1
SUMMARY_LINES = 10

_HEADER = ("kind", "what", "names", "count", "size", "time", "line", "your line", "advice")
_NOTHING = "mpsshim has changed nothing."
_ORIGINS = {None: "", "requested": ", asked for by the code", "data": ", came with the data"}


class Report:
    """Findings come first, then changes by time on the CPU, by bytes and by count."""

    def __init__(self, found: list[Event]) -> None:
        merged: dict[tuple[object, ...], Event] = {}
        for event in found:
            key = (event.patch, event.kind, event.what, event.origin, event.site, event.user_site)
            if merged.setdefault(key, event) is not event:
                merged[key].add(event)
        self.events = sorted(merged.values(), key=_cost, reverse=True)

    def to_dict(self) -> dict[str, Any]:
        """The JSON report."""
        from .hooks import status

        packages = {patch.package for patch in registry.discover()[0].values()} - {"torch"}
        return {
            "format_version": FORMAT_VERSION,
            "versions": {
                "mpsshim": __version__,
                "python": sys.version.split()[0],
                "torch": environment.version_of("torch"),
                "macos": environment.macos_version(),
                **{p: environment.version_of(p) for p in sorted(packages) if p in sys.modules},
            },
            "simulated": environment.is_simulated(),
            "patches": {
                n: {"state": str(s.state), "reason": s.reason} for n, s in status().items()
            },
            "events": [dataclasses.asdict(event) for event in self.events],
        }

    def summary(self) -> str:
        """At most ten lines."""
        device = " (simulated MPS device)" if environment.is_simulated() else ""
        count = len(self.events)
        lines = [f"mpsshim: {count} {'entry' if count == 1 else 'entries'} for this run{device}"]
        shown = self.events if count < SUMMARY_LINES else self.events[: SUMMARY_LINES - 2]
        lines += [f"  {describe(event)}" for event in shown]
        if len(shown) < count:
            lines.append(f"  and {count - len(shown)} more; MPSSHIM_REPORT=report.json lists all")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return tables.as_text(_HEADER, self._rows()) if self.events else _NOTHING

    def _repr_html_(self) -> str:
        return tables.as_html(_HEADER, self._rows() or [["", _NOTHING]])

    def _rows(self) -> tables.Rows:
        return [
            (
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
            for event in self.events
        ]


def report() -> Report:
    """What mpsshim has changed so far, in this process and its finished children."""
    return Report(events.snapshot() + family.received())


def short(site: str) -> str:
    """A path from its package or from the working folder."""
    if "site-packages" + os.sep in site:
        return site.rpartition("site-packages" + os.sep)[2]
    try:
        return site.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return site


def _cost(event: Event) -> tuple[float, ...]:
    return event.kind == "finding", event.seconds, event.bytes, event.count


def describe(event: Event) -> str:
    """An event on one line."""
    where = short(event.user_site)
    if event.site != event.user_site:
        where += f" via {short(event.site)}"
    figures = ", ".join(filter(None, (f"{event.count}x", _size(event.bytes), _time(event.seconds))))
    names = f": {_names(event, 3)}" if event.names else ""
    advice = f"; {event.advice}" if event.advice else ""
    line = f"{where}: {_what(event)}{names} [{event.patch}, {figures}]{advice}"
    return " ".join(line.splitlines())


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
