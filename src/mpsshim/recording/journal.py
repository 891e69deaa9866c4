"""A process's events in a file that is always current, so that they survive a kill.

The file holds a line of JSON with the owner's lineage, then an entry for each event: its totals,
the length of its description, and the description as JSON. The totals are updated through a
memory map, so counting an event again takes no system call.
"""

import contextlib
import dataclasses
import json
import mmap
import os
import struct
from pathlib import Path
from typing import Any, NamedTuple

from mpsshim.recording.events import Event

_TOTALS = struct.Struct("qqd")  # count, bytes, seconds
_ENTRY = struct.Struct("qqdq")  # the totals and the description's length


class Journal:
    """Writes one process's journal. Its callers hold the lock of `events`."""

    def __init__(self, folder: Path, lineage: list[str]) -> None:
        self.path = folder / f"{os.urandom(8).hex()}.journal"
        self.is_complete = True
        self._header = json.dumps(lineage).encode() + b"\n"
        self._offsets: dict[int, int] = {}  # of each event's totals, by the event's id
        self._map: mmap.mmap | None = None
        self.path.write_bytes(self._header)

    def save(self, event: Event, new_name: str | None = None) -> None:
        """Bring an event's entry up to date. It never raises."""
        try:
            offset = self._offsets.get(id(event))
            if offset is None:
                self._offsets[id(event)] = self._append(event)
                return
            if self._map is not None:
                totals = _TOTALS.pack(event.count, event.bytes, event.seconds)
                self._map[offset : offset + _TOTALS.size] = totals
            if new_name:
                self._append(
                    dataclasses.replace(event, names=[new_name], count=0, bytes=0, seconds=0.0)
                )
        except (OSError, ValueError, TypeError, IndexError, struct.error):
            self.is_complete = False

    def clear(self) -> None:
        self._offsets.clear()
        self._map = None
        with contextlib.suppress(OSError), open(self.path, "r+b") as file:
            file.truncate(len(self._header))

    def remove_if_empty(self) -> None:
        if not self._offsets:
            with contextlib.suppress(OSError):
                self.path.unlink()

    def _append(self, event: Event) -> int:
        description = json.dumps(dataclasses.asdict(event)).encode()
        head = _ENTRY.pack(event.count, event.bytes, event.seconds, len(description))
        with open(self.path, "r+b") as file:
            offset = file.seek(0, 2)
            file.write(head + description)
            file.flush()
            self._map = mmap.mmap(file.fileno(), 0)
        return offset


class Contents(NamedTuple):
    lineage: list[str]  # the owner's ancestors, oldest first, and the owner
    events: list[Event]


def read(path: Path) -> Contents:
    """What a journal holds now, less an entry that its owner is writing or was killed writing."""
    lineage: list[str] = []
    found = []
    with (
        contextlib.suppress(OSError, ValueError, TypeError, struct.error),
        open(path, "rb") as file,
    ):
        lineage = json.loads(file.readline())
        while head := file.read(_ENTRY.size):
            count, nbytes, seconds, length = _ENTRY.unpack(head)
            fields: dict[str, Any] = json.loads(file.read(length))
            found.append(Event(**fields | {"count": count, "bytes": nbytes, "seconds": seconds}))
    return Contents(lineage, found)
