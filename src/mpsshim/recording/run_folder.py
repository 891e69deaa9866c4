"""The folder in which the processes of one run keep their journals. The last to leave removes it."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from mpsshim.base import settings
from mpsshim.recording import journal

if sys.platform != "win32":
    import fcntl


class RunFolder:
    """Processes join, leave and write the report only while they hold `locked()`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def journal_of(self, member: str) -> Path:
        return self.path / f"{member}.journal"

    def journals(self) -> list[Path]:
        try:
            return sorted(self.path.glob("*.journal"))
        except OSError:
            return []

    def is_in_use(self) -> bool:
        return any(map(journal.is_held, self.journals()))

    @contextlib.contextmanager
    def locked(self, wait: bool = True) -> Iterator[None]:
        """Make the folder if need be, and keep other processes out."""
        if sys.platform == "win32":
            raise OSError("Windows has no flock")
        while True:  # the process that we wait for may remove the folder
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                self.path.mkdir(mode=0o700)
            try:
                handle = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            except FileNotFoundError:
                continue
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                if self._is_open_as(handle):
                    yield
                    return
            finally:
                fcntl.flock(handle, fcntl.LOCK_UN)  # a fork may have copied the handle
                os.close(handle)

    def remove_if_unused(self) -> None:
        if not self.is_in_use():
            with contextlib.suppress(OSError):
                for path in self.journals():
                    path.unlink()
                self.path.rmdir()

    def _is_open_as(self, handle: int) -> bool:
        try:
            return os.path.samestat(os.fstat(handle), self.path.stat())
        except FileNotFoundError:
            return False


def beside(report: str) -> RunFolder:
    """The folder of all processes that write this report, related or not."""
    path = Path(report)
    return RunFolder(path.with_name(f".{path.name}.mpsshim"))


def private(run: str) -> Iterator[RunFolder]:
    """Places for a run that shares no report, the best first.

    The cache comes before the temporary folder because `sweep` may clear what a kill leaves there.
    """
    if (runs := _runs()).is_absolute():
        yield RunFolder(runs / run)
    import tempfile

    with contextlib.suppress(FileNotFoundError):
        yield RunFolder(Path(tempfile.gettempdir(), f"mpsshim-{run}"))


def sweep() -> None:
    """Remove from the cache the folders of runs whose last process was killed."""
    with contextlib.suppress(OSError):
        for folder in map(RunFolder, list(_runs().iterdir())):
            with contextlib.suppress(OSError), folder.locked(wait=False):
                folder.remove_if_unused()


def _runs() -> Path:
    return settings.cache_folder() / "runs"
