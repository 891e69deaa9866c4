"""Say at once, and once, that float64 which the code asked for by name has been narrowed.

A run that hangs or is killed never reaches the summary. This is no Python warning, so `-W error`
does not make it fatal.
"""

from mpsshim.base import settings
from mpsshim.base.stderr import say
from mpsshim.recording import callsites, events, formatting

_has_spoken = False


def narrowed_by_name() -> None:
    global _has_spoken
    if _has_spoken or settings.log_level() == "quiet":
        return
    _has_spoken = True
    where = formatting.place(*(f"{file}:{line}" for file, line in callsites.locate()))
    say(
        f"mpsshim: {where} asks for float64, which the GPU lacks, and gets float32 "
        f"(about 7 digits); {settings.EXACT_REMEDY}"
    )


def _start_afresh() -> None:
    global _has_spoken
    _has_spoken = False


events.on_clear.append(_start_afresh)
