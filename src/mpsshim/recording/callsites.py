"""Find the line that caused what is happening now: the library's, and the user's behind it."""

import enum
import functools
import os
import sys
from types import FrameType

Site = tuple[str, int]
Sites = tuple[Site, Site]  # the nearest line, and the user's

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OUR_FOLDERS = (PACKAGE, f"{PACKAGE.removesuffix(os.sep)}_simulator{os.sep}")
_COMMAND_FOLDER = f"{PACKAGE}cli{os.sep}"  # it holds the demo, which stands for a user's script
# Not `sysconfig`'s folder, which Homebrew's Python names by another path than its modules have.
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
UNKNOWN: Site = ("<unknown>", 0)
# Files of torch that only pass a call on.
_PLUMBING = (
    *("_tensor.py", "_ops.py", "_utils.py", "_compile.py", "_jit_internal.py", "overrides.py"),
    *("serialization.py", "functional.py", "nn/functional.py", "nn/modules/", "nn/parameter.py"),
    *("utils/_", "autograd/", "_dynamo/", "_functorch/", "_inductor/", "_subclasses/", "fx/"),
    *("_utils_internal.py", "_library/", "_decomp/", "_refs/", "_prims", "backends/"),
)


class _Role(enum.Enum):
    PLUMBING = enum.auto()
    LIBRARY = enum.auto()
    USER = enum.auto()


_PLUMBING_ROLE, _USER_ROLE = _Role.PLUMBING, _Role.USER


def locate() -> Sites:
    """The nearest line outside mpsshim, and the nearest outside installed packages."""
    nearest, user = _search(sys._getframe(1))
    if user is None:
        nearest, user = frames()
    if nearest is None:
        return UNKNOWN, UNKNOWN
    where = (nearest.f_code.co_filename, nearest.f_lineno)
    if user is None or user is nearest:
        return where, where
    return where, (user.f_code.co_filename, user.f_lineno)


def frames() -> tuple[FrameType | None, FrameType | None]:
    """The frames of the two lines that `locate` gives."""
    nearest, user = _search(sys._getframe(1))
    if user is None:  # autograd's own thread has no callers: look at the one that waits for it
        for frame in sys._current_frames().values():
            if _is_waiting_for_backward(frame):
                waiting, user = _search(frame)
                return nearest or waiting, user
    return nearest, user


def is_ours(filename: str) -> bool:
    return filename.startswith(_OUR_FOLDERS) and not filename.startswith(_COMMAND_FOLDER)


def is_users(filename: str) -> bool:
    return _role(filename) is _USER_ROLE


def is_plumbing(filename: str) -> bool:
    """Whether code in this file only passes calls on, so that its caller is the one to name."""
    return _role(filename) is _PLUMBING_ROLE


def _search(frame: FrameType | None) -> tuple[FrameType | None, FrameType | None]:
    nearest = None
    while frame is not None:
        role = _role(frame.f_code.co_filename)
        if role is _USER_ROLE:
            return nearest or frame, frame
        if nearest is None and role is not _PLUMBING_ROLE:
            nearest = frame
        frame = frame.f_back
    return nearest, None


def _is_waiting_for_backward(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    return name.endswith("run_backward") and _role(frame.f_code.co_filename) is _PLUMBING_ROLE


@functools.lru_cache(maxsize=4096)
def _role(filename: str) -> _Role:
    torch = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or "?/") + os.sep
    if filename.startswith(torch):
        return _Role.PLUMBING if filename[len(torch) :].startswith(_PLUMBING) else _Role.LIBRARY
    if is_ours(filename) or filename.startswith(("<frozen", "<eval_with_key")):
        return _Role.PLUMBING
    if filename.startswith(_COMMAND_FOLDER):
        return _Role.USER
    if filename.startswith(("<timed ", "<magic-timeit")):  # %%time hides which cell it is in
        return _Role.LIBRARY
    if {"site-packages", "dist-packages"} & set(filename.split(os.sep)):
        return _Role.LIBRARY
    if filename.startswith(_STANDARD_LIBRARY):
        return _Role.PLUMBING
    return _Role.USER
