"""After a fatal error that a setting would have avoided, name the variable to set."""

import atexit
import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any

from mpsshim.base import mps_errors, settings, shell, versions
from mpsshim.base.stderr import say
from mpsshim.recording import ending, events, gpu_use, messages
from mpsshim.runtime import discovery, manager, need, supply, where

_LONGEST_CHAIN = 10  # a chain of causes can be a cycle
_OUT_OF_MEMORY = (
    "mpsshim: the GPU's memory is full; use a smaller batch or half precision, and keep no tensors "
    "from earlier steps. Do not set the watermark ratio to 0 as torch suggests: that removes the only "
    "guard against freezing the Mac"
)
_hinted: int | None = None  # the id of the last error that was looked at


def install() -> None:
    """Look at the fatal error as the program exits."""
    atexit.register(_at_exit)


def watch_prompt() -> None:
    """Look at each error of Python's own prompt.

    A script's `sys.excepthook` is left alone, because consoles behave differently once it is set.
    """
    has_gpu = versions.mps_available() or versions.is_cuda_build()
    is_at_prompt = sys.flags.interactive or hasattr(sys, "ps1")
    if has_gpu and is_at_prompt and not shell.current():
        previous = sys.excepthook

        def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
            previous(kind, error, traceback)
            print_hint(error)

        sys.excepthook = excepthook


def hint(error: BaseException | None) -> str | None:
    """The line for this error, or for one that caused it or was being handled, if any."""
    for link in itertools.islice(_chain(error), _LONGEST_CHAIN):
        if line := _hint_for(link):
            return line
    if error is None or shell.current() or where.was_used(events.notes()) is not False:
        return None
    advice = gpu_use.cuda_advice(events.notes())  # as before `assert torch.cuda.is_available()`
    return f"mpsshim: the GPU was not used, and {advice}" if advice else None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _hint_for(error: BaseException) -> str | None:
    if _is_from_a_worker_without_the_shim(error):
        return "mpsshim: set MPSSHIM=1, so that worker processes have mpsshim too"
    text = _text(error)
    if re.search(mps_errors.OUT_OF_MEMORY, text):
        return _OUT_OF_MEMORY
    if advice := supply.advice_after(text):
        return f"mpsshim: {advice}"
    for patch in manager.switched_off():
        can_help = patch.target in sys.modules and not need.why_not_needed(patch)
        if can_help and patch.errors and re.search(patch.errors, text):
            variable = settings.variable_of(patch.name)
            return f"mpsshim: set {variable}=1 to have this handled ({patch.summary})"
    fits_narrowing = re.search(mps_errors.AFTER_NARROWING, text)
    if fits_narrowing and "float32" in map(messages.name_of, events.snapshot()):
        return f"mpsshim: float64 became float32, which can cause this; {settings.EXACT_REMEDY}"
    return None


def _is_from_a_worker_without_the_shim(error: BaseException) -> bool:
    """Whether a pool passed on an error that a patch prevents in this process.

    The workers of joblib, and those of a notebook, do not run the program's `import mpsshim`.
    """
    is_remote = type(error.__cause__).__name__.lstrip("_") == "RemoteTraceback"
    if not is_remote or settings.switch("MPSSHIM") or not versions.mps_available():
        return False
    switched_on = (
        p for p in discovery.discover().patches.values() if p not in manager.switched_off()
    )
    return any(patch.errors and re.search(patch.errors, _text(error)) for patch in switched_on)


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def print_hint(error: BaseException | None) -> None:
    global _hinted
    _hinted = id(error)
    if settings.log_level() != "quiet" and (line := hint(error)):
        say(f"{line}. {messages.how_to_set(line)}" if shell.current() else line)


def _at_exit() -> None:
    error = getattr(sys, "last_value", None) or ending.fatal_error()
    if id(error) != _hinted:
        print_hint(error)
