"""One report for a process and its children: they leave their events where the parent finds them."""

import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from . import settings
from .events import Event

VARIABLE = "MPSSHIM_PARENT"


class _Head(NamedTuple):
    """The process that reports."""

    pid: int
    token: str
    stderr: str  # which file that is
    request: str  # its MPSSHIM_REPORT; a child that is given another reports for itself

    @property
    def mailbox(self) -> Path:
        return Path(tempfile.gettempdir(), f"mpsshim-{self.pid}-{self.token}")


_head: _Head | None = None


def join() -> None:
    """Become a child of the process named in the environment, or else the head of a family."""
    global _head
    request = settings.read("MPSSHIM_REPORT")
    with contextlib.suppress(ValueError):
        pid, token, stderr, theirs = os.environ.get(VARIABLE, "").split(":", 3)
        if token.isalnum() and theirs == request and _is_alive(int(pid)):
            _head = _Head(int(pid), token, stderr, request)
            return
    _head = _Head(os.getpid(), os.urandom(8).hex(), _stderr(), request)
    os.environ[VARIABLE] = ":".join(map(str, _head))


def is_head() -> bool:
    return _head is None or _head.pid == os.getpid()


def shares_stderr() -> bool:
    """Whether the head's summary will appear where this process's would."""
    return _head is not None and _head.stderr == _stderr()


def send(events: list[Event]) -> bool:
    """Leave a child's events for the head. False if it will not get them."""
    if _head is None or not _is_alive(_head.pid):
        return False
    try:
        _head.mailbox.mkdir(mode=0o700, exist_ok=True)
        draft = _head.mailbox / f"{os.getpid()}-{os.urandom(4).hex()}.part"
        draft.write_text(json.dumps([dataclasses.asdict(event) for event in events]))
        draft.replace(draft.with_suffix(".json"))
    except OSError:
        return False
    return True


def received() -> list[Event]:
    """The events of the children that have ended."""
    events: list[Event] = []
    if _head is not None and is_head():
        with contextlib.suppress(OSError, ValueError, TypeError):
            for letter in sorted(_head.mailbox.glob("*.json")):
                events += [Event(**fields) for fields in json.loads(letter.read_text())]
    return events


def close() -> None:
    if _head is not None and is_head():
        with contextlib.suppress(OSError):
            shutil.rmtree(_head.mailbox)


def _stderr() -> str:
    try:
        file = os.fstat(2)
    except OSError:
        return ""
    return f"{file.st_dev}.{file.st_ino}"


def _is_alive(pid: int) -> bool:
    if os.name != "posix":  # there, signal 0 is no mere question
        return True
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError):
        return False
    return True
