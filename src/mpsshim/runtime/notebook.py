"""In a notebook, where exit never comes, show the summary after each cell that adds to it."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from mpsshim.base import settings, shell
from mpsshim.base.stderr import say
from mpsshim.recording import events, messages
from mpsshim.recording.events import Event
from mpsshim.runtime import error_hints, intent, summary
from mpsshim.runtime.report import Report, report_of

_shown: set[tuple[object, ...]] = set()
_watched_in: int | None = None  # the process, since a fork copies this


def install() -> None:
    global _watched_in
    current = shell.current()
    if current is not None and _after_cell not in current.events.callbacks["post_run_cell"]:
        current.events.register("post_run_cell", _after_cell)
        _watched_in = os.getpid()


def is_watched() -> bool:
    return _watched_in == os.getpid()


def show_what_is_new(is_last: bool = False) -> None:
    """Print the summary of entries not shown yet, here or by a child that printed its own."""
    whole = report_of(skip_printed=True)
    new = Report([event for event in whole.entries if _identity(event) not in _shown])
    earlier = [event for event in whole.entries if _identity(event) in _shown]
    _shown.update(map(_identity, new.entries))
    is_first_word = not any(map(messages.of, earlier))
    text = summary.if_worth_saying(
        new.entries, earlier, by_name=intent.is_by_name(), is_over=is_last and is_first_word
    )
    if text and settings.log_level() != "quiet":
        say(text)


@contextlib.contextmanager
def memory_kept() -> Iterator[None]:
    """Remember what has been shown, across a block that counts its events apart."""
    shown = set(_shown)
    try:
        yield
    finally:
        _shown.update(shown)


def _after_cell(result: Any) -> None:
    sys.stdout.flush()  # a kernel buffers it, and the cell's own output should come first
    error_hints.print_hint(getattr(result, "error_in_exec", None))
    if not shell.is_inside_a_cell():  # where the output may be captured
        show_what_is_new()


def _identity(event: Event) -> tuple[object, ...]:
    """What makes an entry new. A harmless one is not new just because another line causes it."""
    message = messages.of(event)
    if message is not None and message.weight is messages.Weight.HARMLESS:
        return (message.name,)
    if messages.name_of(event) == "gpu-gave-nothing":  # its line is the busiest, which changes
        return (event.what,)
    return event.patch, event.what, event.origin, event.site, event.user_site


events.on_clear.append(_shown.clear)
