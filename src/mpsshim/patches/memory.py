"""Give back the GPU memory that batches of many shapes pile up, and warn when it runs short.

Without it: MPS keeps a buffer and a compiled graph for each shape, without a bound, and can reserve
ten times what the tensors need (https://github.com/pytorch/pytorch/issues/181213). From torch 2.13,
`empty_cache()` frees both. Up to 2.14, work that the GPU has no memory for gives zeros and no error
(https://github.com/pytorch/pytorch/pull/198883).

The patch looks after each backward pass, download and upload without gradients, and at exit. To look
does not wait for the GPU.
"""

import atexit
import threading
from typing import Any

import torch
from torch import Tensor, mps

from mpsshim.base import locks, versions
from mpsshim.base.stderr import warn
from mpsshim.dtypes.entry import methods
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import backward_engine, first_use, internals, quirks
from mpsshim.recording import events

SHARE = 0.25  # of the recommended size
# A run with steady shapes reaches its peak in fewer steps: its first two, a last batch, a validation.
RISES = 6
_SHORT = (
    "the GPU's memory has passed the size that macOS recommends. If it runs out, this torch gives "
    "zeros without an error; use a smaller batch or model, or upgrade to torch "
    f"{quirks.THREADS_AND_MEMORY_FIXED_IN} (https://github.com/pytorch/pytorch/pull/198883)"
)


def unneeded() -> str | None:
    return None if hasattr(mps, "recommended_max_memory") else "this torch has no such size"


def apply(edits: Edits) -> None:
    first_use.watch(edits)
    edits.when(
        facts.TENSOR_IS_ON_GPU, lambda edits: edits.until(facts.FORKED_WITH_DEVICE, _install)
    )


def probe() -> None:
    """Pile up buffers of many sizes, on a GPU that is said to recommend 64 MiB."""
    from unittest import mock

    with mock.patch.object(mps, "recommended_max_memory", lambda: 2**26):
        for mebibytes in range(11, 41, 2):
            torch.empty(mebibytes << 20, dtype=torch.uint8, device="mps")[:1].cpu()
    said = {event.message for event in (*events.snapshot(), *events.notes())}
    assert said & {"cache-emptied", "memory"}, "the cache grows unseen"


class _Watch:
    """Follows the peak of what the driver holds, and of the part of it that no tensor uses."""

    def __init__(self, edits: Edits) -> None:
        self.edits = edits
        self.may_empty = versions.torch_is(">=2.13")
        self.must_warn = quirks.full_gpu_gives_zeros()
        self.start_again()

    def start_again(self) -> None:
        self.peak = self.most_spare = self.rises = self.largest_rise = 0

    def look(self, used: object = None) -> None:
        """`used` is the tensor that the program is busy with."""
        held = mps.driver_allocated_memory()
        if held > self.peak:
            self._note_peak(held, used)

    def _note_peak(self, held: int, used: object) -> None:
        self.peak, recommended = held, mps.recommended_max_memory()
        if self.must_warn and held > recommended:
            self.must_warn = False
            warn(_SHORT)
            self.edits.record("note", "the GPU passed its recommended memory", message="memory")
        spare = held - mps.current_allocated_memory()
        if spare > self.most_spare:
            self.rises += 1
            self.largest_rise = max(self.largest_rise, spare - self.most_spare)
            self.most_spare = spare
        # The largest rise is what one step needs, and would take again at once.
        has_piled_up = self.rises >= RISES and spare - self.largest_rise > SHARE * recommended
        if has_piled_up and self.may_empty and _is_gpus_thread(used):
            mps.empty_cache()
            freed = max(held - mps.driver_allocated_memory(), 0)
            what = "the GPU's cache was emptied (batches of many shapes had filled it)"
            self.edits.record("workaround", what, nbytes=freed, message="cache-emptied")
            self.start_again()


def _is_gpus_thread(used: object) -> bool:
    """Whether this thread may wait for the GPU: one that only works on the CPU must not start to."""
    with internals.without_torch_function():
        is_on_gpu = isinstance(used, Tensor) and used.is_mps
    return is_on_gpu or threading.current_thread() is threading.main_thread()


def _install(edits: Edits) -> None:
    watch = _Watch(edits)

    def download(function: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        result = function(t, *args, **kwargs)
        watch.look(t)
        return result

    def at_exit() -> None:
        watch.may_empty = False
        watch.look()

    internals.optional(
        edits, "backward passes", lambda part: backward_engine.after_each_pass(part, watch.look)
    )
    internals.optional(edits, "conversions", methods.install)
    edits.set(methods, "before_inference_to", watch.look)
    for name in ("cpu", "tolist"):
        edits.wrap(Tensor, name, download)
    atexit.register(at_exit)
    edits.on_undo(lambda: atexit.unregister(at_exit))


def _after_fork() -> None:
    """A forked child must not ask Metal anything."""
    if facts.TENSOR_IS_ON_GPU.holds:
        facts.FORKED_WITH_DEVICE.establish()


locks.after_fork(_after_fork)
