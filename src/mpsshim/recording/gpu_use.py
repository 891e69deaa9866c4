"""The notes that say whether a run used the GPU. The `gpu_use` patch makes them."""

from mpsshim.base import settings
from mpsshim.recording import callsites, formatting, messages
from mpsshim.recording.events import Event

PATCH = "gpu_use"
MADE_TENSOR = "a tensor was put on the GPU"
COMPUTED_ON_GPU = "a calculation ran on the GPU"
TRAINED_ON_GPU = "gradients were computed on the GPU"
TRAINED_ON_CPU = "gradients were computed on the CPU"
ASKED_FOR_CUDA = "CUDA was asked for, and is absent"
_NEVER_TOUCH_THE_GPU = ("float64-on-cpu", "sparse-on-cpu")
_WORK_ON_THE_GPU = ("missing_ops", "kernel_limits")  # their workarounds are made of its kernels

always_watched: bool | None = None  # None until the patch is first applied; False once it is undone


def shows_use(event: Event) -> bool:
    if event.patch == PATCH:
        return event.what not in (TRAINED_ON_CPU, ASKED_FOR_CUDA)
    return event.bytes > 0 and messages.name_of(event) not in _NEVER_TOUCH_THE_GPU


def trained_on_cpu_alone(found: list[Event]) -> bool:
    seen = {event.what for event in found if event.patch == PATCH}
    return TRAINED_ON_CPU in seen and TRAINED_ON_GPU not in seen


def shows_work(event: Event) -> bool:
    """Whether the GPU computed something, and did not only hold it."""
    if event.patch == PATCH:
        return event.what in (COMPUTED_ON_GPU, TRAINED_ON_GPU)
    return event.patch in _WORK_ON_THE_GPU and event.kind == "workaround"


def cuda_advice(found: list[Event]) -> str:
    """What to do if the user's own code asked for CUDA; empty if it did not."""
    asked = (e for e in _cuda_requests(found) if callsites.is_users(e.site.rpartition(":")[0]))
    if event := next(asked, None):
        return f"{formatting.short(event.site)} asks for CUDA: {messages.REDIRECT_CUDA}"
    return ""


def advice(found: list[Event], usual: str) -> str:
    """What to do about work that stayed on the CPU. Code for CUDA cannot be given "mps"."""
    if own := cuda_advice(found):
        return own
    if requests := _cuda_requests(found):  # a library may ask, and yet take "mps"
        library = formatting.short(requests[-1].site)
        return f"{usual}; if {library} knows only CUDA, {messages.REDIRECT_CUDA}"
    return usual


def _cuda_requests(found: list[Event]) -> list[Event]:
    is_redirected = settings.mode("cuda") == "on"
    return [event for event in found if event.what == ASKED_FOR_CUDA and not is_redirected]
