"""Give each run a copy of the working folder, so that all start alike and the user's files stay."""

import contextlib
import ctypes
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

MOST_BYTES, MOST_FILES = 2 * 2**30, 100_000
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class TooLarge(ValueError):
    """The working folder cannot be copied for each run."""


class Copy:
    """The copy stands among links to the folder's neighbours, so that `../data` is still found."""

    def __init__(self, original: Path, scratch: Path) -> None:
        self.original, self._scratch = original, scratch
        self._root = scratch / "files"
        self.path = self._root / original.relative_to(original.anchor)
        self._clones = sys.platform == "darwin" and original.stat().st_dev == scratch.stat().st_dev
        self._as_copied: list[object] | None = None
        size = 0
        for count, entry in enumerate(self._entries(original), 1):
            size += entry.stat(follow_symlinks=False).st_size
            if count > MOST_FILES or (size > MOST_BYTES and not self._clones):
                limit = (
                    f"{MOST_FILES:,} files" if count > MOST_FILES else f"{MOST_BYTES / 2**30:g} GiB"
                )
                raise TooLarge(f"{original} holds more than {limit}, too much to copy for each run")

    def notice(self) -> str:
        return (
            f"Each run gets its own copy of {self.original}. Not protected: files outside that "
            "folder, those that the code reaches by a link or an absolute path, and Python "
            "environments and .git inside it."
        )

    def translate(self, text: str) -> str:
        """An argument, with a path into the folder pointing into the copy."""
        option, equals, value = text.partition("=") if not text.startswith("/") else ("", "", text)
        word = value if equals or not option else option
        if not (os.path.isabs(word) or word.startswith("..")):
            return text
        target = Path(os.path.realpath(self.original / word))
        if not target.is_relative_to(self.original):
            return text
        return text.removesuffix(word) + str(self.path / target.relative_to(self.original))

    def translate_back(self, text: str) -> str:
        return text.replace(str(self._root), "")

    def refresh(self) -> None:
        """Make the copy, unless the last run left it as it was."""
        if self._as_copied is None:
            self._link_neighbours()
        elif self._as_copied == self._state():
            return
        else:
            self.path.rename(self._scratch / f"used-{os.urandom(4).hex()}")
            for used in self._scratch.glob("used-*"):
                shutil.rmtree(used, ignore_errors=True)
        self.path.mkdir(parents=True, exist_ok=True)
        for entry in self._entries(self.original):
            self._copy(entry, self.path / os.path.relpath(entry.path, self.original))
        self._as_copied = self._state()

    def _entries(self, folder: Path | str) -> Iterator[os.DirEntry[str]]:
        with contextlib.suppress(PermissionError), os.scandir(folder) as found:
            for entry in found:
                if entry.path != str(self._scratch):
                    yield entry
                    if entry.is_dir(follow_symlinks=False) and not _is_shared(entry):
                        yield from self._entries(entry.path)

    def _state(self) -> list[object]:
        found = (
            (entry.path, entry.stat(follow_symlinks=False)) for entry in self._entries(self.path)
        )
        return [(path, facts.st_size, facts.st_ctime_ns) for path, facts in found]

    def _copy(self, entry: os.DirEntry[str], target: Path) -> None:
        mode = entry.stat(follow_symlinks=False).st_mode
        if stat.S_ISDIR(mode) and not _is_shared(entry):
            target.mkdir()
        elif stat.S_ISLNK(mode) or not stat.S_ISREG(mode) or not os.access(entry, os.R_OK):
            real = os.path.realpath(entry)
            target.symlink_to(self.translate(real) if stat.S_ISLNK(mode) else real)
        elif not self._clones or ctypes.CDLL(None).clonefile(os.fsencode(entry), bytes(target), 0):
            shutil.copy2(entry, target)

    def _link_neighbours(self) -> None:
        for folder in reversed(self.original.parents):
            mirror = self._root / folder.relative_to(folder.anchor)
            mirror.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(PermissionError):
                for neighbour in folder.iterdir():
                    if not self.original.is_relative_to(neighbour):
                        (mirror / neighbour.name).symlink_to(neighbour)


def _is_shared(folder: os.DirEntry[str]) -> bool:
    """Whether a folder is linked and not copied: it is large, and no analysis writes there."""
    marks = (os.path.exists(os.path.join(folder, mark)) for mark in _ENVIRONMENT_MARKS)
    return folder.name == ".git" or any(marks)
