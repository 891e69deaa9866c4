"""The folder in which the processes of one run keep their journals. The last to leave removes it."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from mpsshim.base import settings
from mpsshim.recording import journal, presence, report_file

if sys.platform != "win32":
    import fcntl


def choices(report: str | None) -> list[str]:
    """Where a new run may keep its journals, the best first. None of them is made.

    None is among the user's files. All processes that write one report, related or not, share the
    folder in the cache. That comes first because `sweep` may clear what a kill leaves there.
    """
    own = os.urandom(8).hex()
    shared = hashlib.sha256(os.fsencode(report)).hexdigest()[:16] if report else own
    temporary = os.environ.get("TMPDIR") or "/tmp"  # `tempfile` would try it by writing a file
    folders = [_runs() / shared, Path(temporary, f"mpsshim-{own}").absolute()]
    return [str(folder) for folder in folders if folder.is_absolute()]


def journals(folder: Path) -> list[Path]:
    try:
        return sorted(folder.glob("*.journal"))
    except OSError:
        return []


def is_in_use(folder: Path) -> bool:
    """Whether a process is running that writes one of its journals, or will read one."""
    lineages = (journal.read(path).lineage for path in journals(folder))
    return any(presence.is_running(member) for lineage in lineages for member in lineage)


@contextlib.contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Make the folder if need be, and keep other processes from joining or leaving it."""
    if sys.platform == "win32":
        raise OSError("Windows has no flock")
    while True:  # the process that we wait for may remove the folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        try:
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except FileNotFoundError:
            continue
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if report_file.is_open_as(folder, handle):
                yield
                return
        finally:
            fcntl.flock(handle, fcntl.LOCK_UN)  # a fork may have copied the handle
            os.close(handle)


def remove_if_unused(folder: Path) -> None:
    if not is_in_use(folder):
        with contextlib.suppress(OSError):
            for path in journals(folder):
                path.unlink()
            folder.rmdir()


def sweep() -> None:
    """Remove from the cache the folders of runs whose last process was killed."""
    with contextlib.suppress(OSError):
        for folder in list(_runs().iterdir()):
            with contextlib.suppress(OSError), locked(folder, wait=False):
                remove_if_unused(folder)


def _runs() -> Path:
    return settings.cache_folder() / "journals"  # in "runs", an older release would sweep them
