"""The report: the events so far as a table, a short summary or JSON."""

import dataclasses
import sys
from typing import Any

from mpsshim.base import tables, versions
from mpsshim.base.release import __version__
from mpsshim.recording import (
    checks,
    child_processes,
    events,
    float64_work,
    formatting,
    messages,
    op_settings,
)
from mpsshim.recording.events import Event
from mpsshim.runtime import discovery, manager, need, summary

FORMAT_VERSION = 1

_NOTHING = "mpsshim has changed nothing."


class Report:
    """The events, merged: findings first, then changes by time on the CPU, bytes and count.

    `events` has the changes, and `entries` the summary's notes as well.
    """

    def __init__(self, found: list[Event]) -> None:
        merged: dict[tuple[object, ...], Event] = {}
        for event in found:
            key = (event.patch, event.kind, event.what, event.origin, event.site, event.user_site)
            if merged.setdefault(key, event) is not event:
                merged[key].add(event)
        self.entries = sorted(op_settings.joined(list(merged.values())), key=_cost, reverse=True)
        self.events = [event for event in self.entries if event.kind != "note"]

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
            "checked": checks.totals(self.entries)._asdict(),
            "events": [_as_json(event) for event in self.events],
            "warnings": [_as_warning(event) for event in summary.warnings(self.entries)],
        }

    def summary(self) -> str:
        """Can the numbers be trusted, what is there to do, and did it run on the GPU?"""
        return summary.text(self.entries)

    def __repr__(self) -> str:
        table = tables.as_text(formatting.HEADER, self._rows()) if self.events else _NOTHING
        return f"{table}\n{checked}." if (checked := checks.describe(self.entries)) else table

    def _repr_html_(self) -> str:
        table = tables.as_html(formatting.HEADER, self._rows() or [["", _NOTHING]])
        return f"{table}<p>{checked}.</p>" if (checked := checks.describe(self.entries)) else table

    def _rows(self) -> tables.Rows:
        return [formatting.cells(event) for event in self.events]


def report() -> Report:
    """What mpsshim has changed so far, in this process and its children."""
    return report_of(skip_printed=False)


def report_of(skip_printed: bool) -> Report:
    found = events.snapshot() + events.notes()
    if child_processes.member is not None:
        found += child_processes.member.received(skip_printed=skip_printed)
    return Report(found + float64_work.verdict(found))


def _as_json(event: Event) -> dict[str, Any]:
    return {key: value for key, value in dataclasses.asdict(event).items() if key != "message"}


def _as_warning(event: Event) -> dict[str, Any]:
    return {"name": messages.name_of(event), **dataclasses.asdict(event)}


def _cost(event: Event) -> tuple[float, ...]:
    comes_first = event.kind == "finding" or event.what == float64_work.GPU_IDLE
    return comes_first, event.seconds, event.bytes, event.count
