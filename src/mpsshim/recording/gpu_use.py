"""What is known of whether the run used the GPU. The `gpu_use` patch supplies it."""

import sys

from mpsshim.base import versions
from mpsshim.recording import events, messages
from mpsshim.recording.events import Event

PATCH = "gpu_use"
_MADE_TENSOR = "a tensor was put on the GPU"
_TRAINED_ON_GPU = "gradients were computed on the GPU"
_TRAINED_ON_CPU = "gradients were computed on the CPU"
_NEVER_TOUCH_THE_GPU = ("float64-on-cpu", "sparse-on-cpu")

_is_watching = False
_has_gap = False  # the GPU may have been used while nobody watched
_last_training: str | None = None


def start_watching() -> None:
    global _is_watching
    _is_watching = True


def stop_watching() -> None:
    global _is_watching, _has_gap
    _is_watching, _has_gap = False, True


def note_tensor() -> None:
    events.record(PATCH, "note", _MADE_TENSOR)


def note_training(on_gpu: bool) -> None:
    """Note a backward pass if the one before it was on the other device."""
    global _last_training
    what = _TRAINED_ON_GPU if on_gpu else _TRAINED_ON_CPU
    if what != _last_training:
        _last_training = what
        events.record(PATCH, "note", what, message=None if on_gpu else "cpu-training")


def was_used(found: list[Event]) -> bool | None:
    """Whether anything was on the GPU; None if that is not known. To say no, it asks the device."""
    if any(map(_shows_use, found)):
        return True
    if not versions.mps_available():
        return False
    if _has_gap or not _is_watching:
        return None
    # This finds what was put there before the shim started, or by compiled code.
    return versions.mps_responds() and sys.modules["torch.mps"].current_allocated_memory() > 0


def trained_on_cpu_alone(found: list[Event]) -> bool:
    seen = {event.what for event in found if event.patch == PATCH}
    return _TRAINED_ON_CPU in seen and _TRAINED_ON_GPU not in seen


def _shows_use(event: Event) -> bool:
    if event.patch == PATCH:
        return event.what != _TRAINED_ON_CPU
    return event.bytes > 0 and messages.name_of(event) not in _NEVER_TOUCH_THE_GPU


def _forget() -> None:
    """The notes are going, here or in a forked child, which must not ask the device either."""
    global _has_gap, _last_training
    _has_gap, _last_training = True, None


events.on_clear.append(_forget)
