"""Count the ops that ran on hosted tensors, and sum up those in true float64 for the report.

There can be millions, so each is counted by its nearest line alone, without a lock. The user's
line is the one from which that line was first reached.
"""

import sys
from types import CodeType, FrameType

from mpsshim.base import settings
from mpsshim.base.stderr import say
from mpsshim.recording import callsites, events, formatting
from mpsshim.recording.events import Event

PATCH = "float64"  # in the report; the mode is a setting rather than a patch
RAN_ON_CPU = "float64 ran on the CPU"
DOWNLOADED = "copied to the CPU for float64 work"
UPLOADED = "copied to the GPU after float64 work"
_SPARSE = "sparse"
_FOR_SPARSE = {
    RAN_ON_CPU: "sparse or nested work ran on the CPU",
    DOWNLOADED: "copied to the CPU for sparse work",
    UPLOADED: "copied to the GPU after sparse work",
}
CHOSE_EXACT = "chose exact float64"
WIDEN_THE_MODEL = "to keep float64, call .double() on the model or on the other operands"
GPU_IDLE = "nearly all the work was float64, which runs on the CPU, so the GPU gave nothing"
_NEARLY_ALL = 20  # times the GPU's work
_MIRROR_EVERY = 64  # so a process that is killed loses at most this many ops of each line
_MOST_CODES = 10_000
_FEWEST_OPS = 100  # below which there is no verdict

# By the id of a code object, which is slow to hash. Each is kept, so that no id is used again.
_lines: dict[int, dict[int, Event] | None] = {}  # each one's events by offset; None for plumbing
_codes: list[CodeType] = []
_device_bytes = 0
_has_spoken = False
_hosted: set[str] = set()  # why tensors were hosted: float64, sparse, a patch that chose exact


def count_op(nbytes: int) -> None:
    """Count one op at the nearest line outside torch's plumbing and the shim."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        try:
            by_offset = _lines[id(frame.f_code)]
        except KeyError:
            by_offset = _first_sight(frame.f_code)
        if by_offset is None:
            frame = frame.f_back
        elif event := by_offset.get(frame.f_lasti):
            event.count += 1
            event.bytes += nbytes
            if event.count % _MIRROR_EVERY == 0:
                events.update_mirror(event)
                if event.count.bit_count() == 1:
                    _say_if_gpu_is_idle()
            return
        else:
            by_offset[frame.f_lasti] = record("cpu", RAN_ON_CPU, nbytes)
            return
    record("cpu", RAN_ON_CPU, nbytes)


def record(kind: events.Kind, what: str, nbytes: int) -> Event:
    """Count hosted work: as float64 if any tensor is hosted for that, since an op does not say why."""
    if _hosted == {_SPARSE}:
        patch, what = _SPARSE, _FOR_SPARSE[what]
    else:
        patch = PATCH
    message = f"{patch}-on-cpu" if kind == "cpu" else None
    return events.record(patch, kind, what, nbytes=nbytes, message=message)


def record_narrowed(what: str, nbytes: int) -> None:
    """Count float64 that was narrowed although the mode is exact, since it met float32."""
    events.record(
        PATCH,
        "narrowed",
        what,
        nbytes=nbytes,
        origin="data",
        advice=WIDEN_THE_MODEL,
        message="float32-model",
    )


def note_sparse() -> None:
    _hosted.add(_SPARSE)


def note_float64(chooser: str | None) -> None:
    """Note that float64 is hosted, and say in the report which patch chose that, if one did."""
    _hosted.add(PATCH)
    if chooser and chooser not in _hosted:
        _hosted.add(chooser)
        advice = "MPSSHIM_FLOAT64=narrow would use float32 on the GPU instead"
        events.record(chooser, "cpu", CHOSE_EXACT, advice=advice, message="float64-on-cpu")


def _first_sight(code: CodeType) -> dict[int, Event] | None:
    if len(_codes) >= _MOST_CODES:  # a program that compiles code as it runs
        _lines.clear()
        _codes.clear()
    _codes.append(code)
    return _lines.setdefault(id(code), None if callsites.is_plumbing(code.co_filename) else {})


def estimate_gpu_work() -> None:
    """Note that the GPU has done a piece of work, and how much memory it had to work on."""
    global _device_bytes
    _device_bytes += sys.modules["torch.mps"].current_allocated_memory()


def verdict(found: list[Event]) -> list[Event]:
    """One more event for the report, if the GPU gave nothing."""
    if not _gpu_was_idle(found):
        return []
    busiest = max((e for e in found if e.what == RAN_ON_CPU), key=lambda event: event.bytes)
    advice = "run it on the CPU, or use float32 where that is enough"
    sites = (busiest.site, busiest.user_site)
    return [
        Event(PATCH, "cpu", GPU_IDLE, None, *sites, advice, count=1, message="gpu-gave-nothing")
    ]


def _say_if_gpu_is_idle() -> None:
    """Say it once, as soon as a line that runs again and again shows it. A run may last for days."""
    global _has_spoken
    if _has_spoken or settings.log_level() == "quiet":
        return
    for event in verdict(events.snapshot()):
        _has_spoken = True
        where = formatting.place(event.site, event.user_site)
        say(f"mpsshim: [{event.message}] {where}: so far, {event.what}; {event.advice}")


def _gpu_was_idle(found: list[Event]) -> bool:
    """Whether float64 results far outweigh what the GPU can have worked on.

    The GPU's ops are not counted, which would slow them. Its work is estimated as the memory that
    it held, summed over the moments at which it delivered: each download and each backward pass.
    """
    ran = [event for event in found if event.what == RAN_ON_CPU]
    if sum(event.count for event in ran) < _FEWEST_OPS:
        return False
    mps = sys.modules.get("torch.mps")
    held_now = mps.current_allocated_memory() if mps and _lines else 0
    downloaded = sum(event.bytes for event in found if event.what == DOWNLOADED)
    on_device = max(_device_bytes + held_now, downloaded)
    return sum(event.bytes for event in ran) > _NEARLY_ALL * on_device


def _start_afresh() -> None:
    global _device_bytes, _has_spoken
    _lines.clear()
    _hosted.clear()
    _device_bytes, _has_spoken = 0, False


events.on_clear.append(_start_afresh)
