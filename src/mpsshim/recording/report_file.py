"""Read and write the file that `MPSSHIM_REPORT` names."""

import contextlib
import errno
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from mpsshim.recording.events import Event

# Its folder is closed to us, or the file is mounted by itself, as into a container.
_ONLY_THE_FILE_IS_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


def is_stream(path: str) -> bool:
    """Whether it is a pipe, a terminal or the like, which can only be written to."""
    if not os.path.exists(path):
        return False
    return not os.path.isfile(path) or any(is_open_as(path, stream) for stream in (1, 2))


def events_since(path: str, time: float) -> list[Event]:
    """The events and warnings in a report that was written after a time; none in any other file."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        if os.path.getmtime(path) >= time:
            with open(path, encoding="utf-8") as file:
                report = json.load(file)
            warnings = [w for w in report.get("warnings", ()) if w.pop("name") != "gpu-unused"]
            return [Event(**fields) for fields in (*report["events"], *warnings)]
    return []


def write(path: str, report: dict[str, Any]) -> None:
    write_text(path, json.dumps(report, indent=2) + "\n")


def write_text(path: str, text: str) -> None:
    """Replace the file in one step, so that a reader never sees part of it."""
    if is_stream(path):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        with open(path, "a", encoding="utf-8") as stream:  # it may be a log that output goes to
            stream.write(text)
        return
    path = os.path.realpath(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = os.path.join(os.path.dirname(path), f".mpsshim-{os.urandom(8).hex()}")
    try:
        Path(draft).write_text(text, "utf-8")
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    except OSError as error:
        if error.errno not in _ONLY_THE_FILE_IS_WRITABLE or not os.path.isfile(path):
            raise
        _overwrite(path, text.encode())
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def _overwrite(path: str, new: bytes) -> None:
    """Write over a file, and put its contents back if that fails. They need no further space."""
    old = Path(path).read_bytes()
    try:
        _write_from_start(path, new)
    except OSError:
        _write_from_start(path, old)
        raise


def _write_from_start(path: str, data: bytes) -> None:
    with open(path, "r+b") as file:
        file.write(data)
        file.truncate()


def is_open_as(path: str | Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except OSError:
        return False
