"""The notes that say whether a run used the GPU. The `gpu_use` patch makes them."""

from mpsshim.recording import messages
from mpsshim.recording.events import Event

PATCH = "gpu_use"
MADE_TENSOR = "a tensor was put on the GPU"
TRAINED_ON_GPU = "gradients were computed on the GPU"
TRAINED_ON_CPU = "gradients were computed on the CPU"
_NEVER_TOUCH_THE_GPU = ("float64-on-cpu", "sparse-on-cpu")

always_watched: bool | None = None  # None until the patch is first applied; False once it is undone


def shows_use(event: Event) -> bool:
    if event.patch == PATCH:
        return event.what != TRAINED_ON_CPU
    return event.bytes > 0 and messages.name_of(event) not in _NEVER_TOUCH_THE_GPU


def trained_on_cpu_alone(found: list[Event]) -> bool:
    seen = {event.what for event in found if event.patch == PATCH}
    return TRAINED_ON_CPU in seen and TRAINED_ON_GPU not in seen
