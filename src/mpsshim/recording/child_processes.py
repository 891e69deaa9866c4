"""One report for a process and its children: they leave their events where the parent finds them."""

import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from mpsshim.base import settings
from mpsshim.recording.events import Event

VARIABLE = "MPSSHIM_PARENT"


class Parent(NamedTuple):
    """The process that reports."""

    pid: int
    token: str
    stderr: str  # which file that is
    request: str  # its MPSSHIM_REPORT; a child that is given another reports for itself

    @property
    def spool_dir(self) -> Path:
        return Path(tempfile.gettempdir(), f"mpsshim-{self.pid}-{self.token}")


_parent: Parent | None = None


def join() -> None:
    """Become a child of the process named in the environment, or else the parent of those to come."""
    global _parent
    request = settings.read("MPSSHIM_REPORT")
    with contextlib.suppress(ValueError):
        pid, token, stderr, theirs = os.environ.get(VARIABLE, "").split(":", 3)
        if token.isalnum() and theirs == request and _is_alive(int(pid)):
            _parent = Parent(int(pid), token, stderr, request)
            return
    _parent = Parent(os.getpid(), os.urandom(8).hex(), _stderr(), request)
    os.environ[VARIABLE] = ":".join(map(str, _parent))


def is_parent() -> bool:
    return _parent is None or _parent.pid == os.getpid()


def shares_stderr() -> bool:
    """Whether the parent's summary will appear where this process's would."""
    return _parent is not None and _parent.stderr == _stderr()


def send(events: list[Event]) -> bool:
    """Leave a child's events for the parent. False if it will not get them."""
    if _parent is None or not _is_alive(_parent.pid):
        return False
    try:
        _parent.spool_dir.mkdir(mode=0o700, exist_ok=True)
        draft = _parent.spool_dir / f"{os.getpid()}-{os.urandom(4).hex()}.part"
        draft.write_text(json.dumps([dataclasses.asdict(event) for event in events]))
        draft.replace(draft.with_suffix(".json"))
    except OSError:
        return False
    return True


def received() -> list[Event]:
    """The events of the children that have ended."""
    events: list[Event] = []
    if _parent is not None and is_parent():
        with contextlib.suppress(OSError, ValueError, TypeError):
            for path in sorted(_parent.spool_dir.glob("*.json")):
                events += [Event(**fields) for fields in json.loads(path.read_text())]
    return events


def close() -> None:
    if _parent is not None and is_parent():
        with contextlib.suppress(OSError):
            shutil.rmtree(_parent.spool_dir)


def _stderr() -> str:
    try:
        file = os.fstat(2)
    except OSError:
        return ""
    return f"{file.st_dev}.{file.st_ino}"


def _is_alive(pid: int) -> bool:
    if os.name != "posix":  # on Windows `os.kill(pid, 0)` is not a liveness check
        return True
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError):
        return False
    return True
