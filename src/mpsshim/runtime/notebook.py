"""In a notebook, where exit never comes, show the summary after each cell that adds to it."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from mpsshim.base import settings, shell
from mpsshim.base.stderr import say
from mpsshim.recording import ending, events, messages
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


def show_what_is_new(is_last: bool = False, error: BaseException | None = None) -> None:
    """Print the summary of entries not shown yet, here or by a child that printed its own."""
    whole = report_of(skip_printed=True)
    new = Report([event for event in whole.entries if _identity(event) not in _shown])
    earlier = [event for event in whole.entries if _identity(event) in _shown]
    _shown.update(map(_identity, new.entries))
    is_first_word = not any(map(messages.of, earlier))
    text = summary.if_worth_saying(
        new.entries + ending.note_of(error),
        earlier,
        by_name=intent.is_by_name(),
        is_over=is_last and is_first_word,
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
    error = getattr(result, "error_in_exec", None)
    error_hints.print_hint(error)
    if not shell.is_inside_a_cell():  # where the output may be captured
        show_what_is_new(error=error)


def _identity(event: Event) -> tuple[object, ...]:
    """What makes an entry new. A harmless one is not new just because another line causes it."""
    message = messages.of(event)
    if message is not None and (
        message.weight is messages.Weight.HARMLESS or message.name == "cuda"
    ):
        return (message.name,)
    if messages.name_of(event) in ("gpu-gave-nothing", "stand-in"):  # their lines do not matter
        return (event.what,)
    return event.patch, event.what, event.origin, event.site, event.user_site


events.on_clear.append(_shown.clear)
