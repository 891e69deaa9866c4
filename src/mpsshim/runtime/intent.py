"""Whether this program asked for the shim by name, or only inherited it from its environment."""

import os
import sys
import traceback

from mpsshim.base import settings

_START_UP = {"site", "sitecustomize", "usercustomize", "_mpsshim_boot", "_mpsshim_pytest"}

_asked_in: int | None = None  # the process, since a fork copies this


def note_import() -> None:
    """Note a request by name, unless `mpsshim` is being imported by Python's start-up."""
    importers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    if importers.isdisjoint(_START_UP):
        note_request()


def note_request() -> None:
    global _asked_in
    _asked_in = os.getpid()


def is_by_name() -> bool:
    """True for `import mpsshim` and `mpsshim run`, but not in their worker processes."""
    processes = sys.modules.get("multiprocessing")
    if processes is not None and processes.parent_process() is not None:
        return False
    if _asked_in == os.getpid() or settings.read("MPSSHIM_RUN") == str(os.getpid()):
        return True
    # An import that follows the environment's own runs no code, and only binds a name.
    names = getattr(sys.modules.get("__main__"), "__dict__", {})
    return any(value is sys.modules.get("mpsshim") for value in list(names.values()))
