"""Calls that gloo has under way, whose results the thread that waits for them will upload.

Two threads must not use MPS at once, so nothing is left to gloo's threads. The program gets gloo's
own `Work` and future, and each method that shows a call to be done writes its results first.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from mpsshim.base import locks
from mpsshim.patches.distributed.staging import Staging
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use, process_groups


class _Call:
    def __init__(self, work: Any, staging: Staging | None, group: Any) -> None:
        self.work, self.staging = work, staging
        self.futures: list[Any] = []
        self.group = None if group is None else weakref.ref(group)
        self.lock = locks.new_lock()
        self.has_succeeded = False  # in gloo

    def finish(self) -> None:
        if self.staging is not None:
            self.staging.write_results()
        self.forget()
        if self.staging is not None:
            self.staging.redirect(_value_of(self.work))

    def forget(self) -> None:
        for handle in (self.work, *self.futures):
            _calls.pop(id(handle), None)


_calls: dict[int, _Call] = {}  # in order, by the id of the `Work` and of each of its futures


def install(edits: Edits) -> None:
    edits = first_use.deferred(edits)
    edits.stays = True  # a call that began before a pause may be waited for inside it
    edits.wrap(dist.Work, "wait", _wait)
    edits.wrap(dist.Work, "get_future", _get_future)
    edits.wrap(dist.Work, "is_completed", _poll)
    edits.wrap(dist.Work, "result", _after_settling)
    edits.wrap(process_groups.Future, "done", _poll)
    for name in ("wait", "value", "then", "add_done_callback"):
        edits.wrap(process_groups.Future, name, _after_settling)
    for name in ("wait_all", "collect_all"):
        edits.wrap(torch.futures, name, _after_settling_all)


def add(work: Any, staging: Staging | None, group: Any = None) -> None:
    """Write the results when the program waits for `work`. A collective names its group."""
    for earlier in _collectives_of(group):
        if not earlier.work.is_completed():  # which finishes a call that nobody will wait for
            break
    _calls[id(work)] = _Call(work, staging, group)


def in_order(group: Any, work: Any) -> Any:
    """Make the wait for a collective that was not staged finish the group's earlier ones."""
    if _calls and _collectives_of(group):
        add(work, None, group)
    return work


def _collectives_of(group: Any) -> list[_Call]:
    calls = () if group is None else dict.fromkeys(_calls.copy().values())
    return [call for call in calls if call.group is not None and call.group() is group]


def _wait(wait: Function, work: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = _calls.get(id(work))
    if call is None:
        return wait(work, *args, **kwargs)
    if not wait(work, *args, **kwargs):  # or it raises; after a timeout the call may yet succeed
        return False
    call.has_succeeded = True
    # Every rank has joined this collective, and so the group's earlier ones too. Programs rely on
    # that when they wait only for the last of several, or for a barrier.
    ordered = _collectives_of(call.group and call.group())
    for earlier in ordered[: ordered.index(call)] if call in ordered else ():
        _settle(earlier.work)
    with call.lock:
        if id(work) in _calls:
            call.finish()
    return True


def _value_of(work: Any) -> Any:
    try:
        future = work.get_future()
    except RuntimeError:  # gloo has no future for some calls
        return ()
    return future.wait()


def _get_future(get_future: Function, work: Any, /) -> Any:
    future = get_future(work)
    if call := _calls.get(id(work)):
        call.futures.append(future)
        _calls[id(future)] = call
    return future


def _poll(is_done: Function, handle: Any, /) -> Any:
    if done := is_done(handle):
        _settle(handle)
    return done


def _after_settling(method: Function, handle: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Finish the call first. A callback, which may use the GPU, then runs in this thread."""
    _settle(handle)
    return method(handle, *args, **kwargs)


def _after_settling_all(function: Function, /, futures: Any) -> Any:
    for future in futures:
        _settle(future)
    return function(futures)


def _settle(handle: object) -> None:
    """Wait for a call and write its results. If it failed, the program's own wait will say so."""
    if call := _calls.get(id(handle)):
        try:
            call.work.wait()
        except RuntimeError:
            if call.has_succeeded:  # the error is the upload's, which gloo would not repeat
                raise
            call.forget()
