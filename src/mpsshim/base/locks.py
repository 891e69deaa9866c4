"""The shim's one kind of lock, which a forked child never finds held by a thread that is gone."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> "threading.RLock":
    """A re-entrant lock that survives a fork."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def after_fork(action: Callable[[], object]) -> None:
    """Call `action` in each forked child, once the locks can be taken."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def _free_locks() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):  # it was free, or the thread that forked holds it
            lock.release()
        else:
            lock._at_fork_reinit()


after_fork(_free_locks)
