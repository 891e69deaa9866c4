"""The summary's answer to "Did it run on the GPU?"."""

from collections.abc import Iterable

from mpsshim.base import versions
from mpsshim.dtypes import modes
from mpsshim.patching import facts
from mpsshim.recording import checks, float64_work, formatting, gpu_use
from mpsshim.recording.events import Event
from mpsshim.runtime.grouping import Groups, named


def was_used(found: list[Event]) -> bool | None:
    """Whether the run had anything on the GPU; None if that is not known. It asks no device."""
    if facts.TENSOR_IS_ON_GPU.holds or any(map(gpu_use.shows_use, found)):
        return True
    if checks.describe(found):
        return True
    return False if gpu_use.always_watched or not versions.mps_available() else None


def was_passed_by(groups: Groups, found: list[Event]) -> bool:
    """Whether there is a GPU, and the program never asked for it."""
    return was_used(found) is False and not _has_hosted_work(groups) and versions.mps_available()


def answer(groups: Groups, found: list[Event]) -> str:
    if named(groups, "gpu-gave-nothing"):
        return f"Hardly [gpu-gave-nothing]: {float64_work.GPU_IDLE}"
    exceptions, used = ", and ".join(_exceptions(groups)), was_used(found)
    if used is None:
        return "That is not known, because the gpu_use patch was not watching all the time"
    if not used:
        if _has_hosted_work(groups):
            return f"No. There was only {exceptions}"
        if versions.mps_available():
            return "No work was seen there [gpu-unused]"
        return "No, there is no Apple GPU here"
    did_work = facts.GPU_COMPUTED.holds or any(map(gpu_use.shows_work, found))
    if not did_work:
        rest = f". The CPU did {exceptions}" if exceptions else ""
        return f"Tensors were put there, but mpsshim saw no calculation with them{rest}"
    if gpu_use.trained_on_cpu_alone(found):
        return f"Only in part. The CPU did {exceptions}"
    return f"Yes, except for {exceptions}" if exceptions else "Yes"


def _has_hosted_work(groups: Groups) -> bool:
    return bool(named(groups, "float64-on-cpu") or named(groups, "sparse-on-cpu"))


def _exceptions(groups: Groups) -> Iterable[str]:
    """The work that the CPU did."""
    for event in named(groups, "cpu-training")[:1]:
        place = formatting.place(event.site, event.user_site)
        yield f"the training at {place}, whose loss was on the CPU [cpu-training]"
    if work := named(groups, "float64-on-cpu"):
        choosers = sorted({e.patch for e in work if e.what == float64_work.CHOSE_EXACT})
        names = " and ".join(choosers).replace(modes.DEFAULT_DTYPE, "the default dtype")
        reason = f" for the sake of {names}" if choosers else ""
        yield f"the float64 work, which keeps all its digits on the CPU{reason}"
    if named(groups, "sparse-on-cpu"):
        yield "the sparse work, which the CPU does"
    if seconds := sum(event.seconds for event in named(groups, "cpu-fallback")):
        yield f"{formatting.duration(seconds)} of calls that needed the CPU"
