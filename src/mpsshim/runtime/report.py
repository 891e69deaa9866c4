"""The report: the events so far as a table, a short summary or JSON."""

import dataclasses
import sys
from typing import Any

from mpsshim.base import settings, tables, versions
from mpsshim.base.release import __version__
from mpsshim.recording import child_processes, events, float64_work, formatting, op_settings
from mpsshim.recording.events import Event
from mpsshim.runtime import discovery, manager, need

FORMAT_VERSION = 1
SUMMARY_LINES = 10

_NOTHING = "mpsshim has changed nothing."


class Report:
    """Findings come first, then changes by time on the CPU, by bytes and by count."""

    def __init__(self, found: list[Event]) -> None:
        merged: dict[tuple[object, ...], Event] = {}
        for event in found:
            key = (event.patch, event.kind, event.what, event.origin, event.site, event.user_site)
            if merged.setdefault(key, event) is not event:
                merged[key].add(event)
        self.events = sorted(op_settings.joined(list(merged.values())), key=_cost, reverse=True)

    def to_dict(self) -> dict[str, Any]:
        """The JSON report."""
        libraries = {p.package: p for p in discovery.discover().patches.values()}
        imported = sorted(name for name in libraries if name != "torch" and name in sys.modules)
        return {
            "format_version": FORMAT_VERSION,
            "versions": {
                "mpsshim": __version__,
                "python": sys.version.split()[0],
                "torch": versions.version_of("torch"),
                "macos": versions.macos_version(),
                **{name: need.version_of(libraries[name]) for name in imported},
            },
            "simulated": versions.is_simulated(),
            "patches": {
                n: {"state": str(s.state), "reason": s.reason} for n, s in manager.status().items()
            },
            "events": [dataclasses.asdict(event) for event in self.events],
        }

    def summary(self) -> str:
        """At most ten lines."""
        device = " (simulated MPS device)" if versions.is_simulated() else ""
        count = len(self.events)
        title = f"mpsshim: {count} {'entry' if count == 1 else 'entries'} for this run{device}"
        if any(map(float64_work.exact_would_avoid, self.events)):
            title += f"; {settings.EXACT_REMEDY}"
        folded = [f"  {line}" for line in float64_work.summary_lines(self.events)]
        others = [event for event in self.events if not float64_work.is_routine(event)]
        room = SUMMARY_LINES - 1 - len(folded)
        shown = others if len(others) <= room else others[: room - 1]
        lines = [title, *(f"  {formatting.describe(event)}" for event in shown), *folded]
        if left := len(others) - len(shown):
            lines.append(f"  and {left} more; MPSSHIM_REPORT=report.json lists all")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return tables.as_text(formatting.HEADER, self._rows()) if self.events else _NOTHING

    def _repr_html_(self) -> str:
        return tables.as_html(formatting.HEADER, self._rows() or [["", _NOTHING]])

    def _rows(self) -> tables.Rows:
        return [formatting.cells(event) for event in self.events]


def report() -> Report:
    """What mpsshim has changed so far, in this process and its children."""
    found = events.snapshot() + child_processes.received()
    return Report(found + float64_work.verdict(found))


def _cost(event: Event) -> tuple[float, ...]:
    comes_first = event.kind == "finding" or event.what == float64_work.GPU_IDLE
    return comes_first, event.seconds, event.bytes, event.count
