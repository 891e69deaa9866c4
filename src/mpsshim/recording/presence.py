"""Tell whether another process is still in its run, without writing anything.

A member holds a read lock on one byte of a file that is installed with the shim, and its id names
the byte and the file. The system drops the lock however the process ends, and at `exec`; a forked
child does not inherit it. Where there are no such locks, every process seems to be alone.
"""

import contextlib
import functools
import os
import struct
import sys

if sys.platform != "win32":
    import fcntl

_FILE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "presence.lock")
if sys.platform == "darwin":  # `struct flock`, which Python does not pack for a query
    _LAYOUT, _FIELDS = "qqihh", ("start", "len", "pid", "type", "whence")
else:
    _LAYOUT, _FIELDS = "hhqqi", ("type", "whence", "start", "len", "pid")


def new_id() -> str:
    return f"{os.urandom(7).hex()}:{_FILE}"


def mark(member: str, *, present: bool) -> None:
    """Take or drop this process's own lock."""
    with contextlib.suppress(OSError):
        file, byte = _byte_of(member)
        fcntl.lockf(file, (fcntl.LOCK_SH | fcntl.LOCK_NB) if present else fcntl.LOCK_UN, 1, byte)


def is_running(member: str) -> bool:
    """Whether another process holds this member's lock."""
    with contextlib.suppress(OSError, ValueError, struct.error):
        file, byte = _byte_of(member)
        fields = {"type": fcntl.F_WRLCK, "whence": os.SEEK_SET, "start": byte, "len": 1, "pid": 0}
        query = struct.pack(_LAYOUT, *(fields[name] for name in _FIELDS))
        answer = struct.unpack(_LAYOUT, fcntl.fcntl(file, fcntl.F_GETLK, query))
        return bool(answer[_FIELDS.index("type")] != fcntl.F_UNLCK)
    return False


def _byte_of(member: str) -> tuple[int, int]:
    if sys.platform == "win32":
        raise OSError("Windows has no fcntl")
    byte, _, path = member.partition(":")
    return _opened(path), int(byte, 16)


@functools.cache
def _opened(path: str) -> int:
    """Open a file for good: closing any descriptor of it would drop this process's locks."""
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
