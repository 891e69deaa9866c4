"""Watch whether the run uses the GPU, so that the summary can say. It changes no result.

The shim does not choose the device, and some libraries choose the CPU on a Mac unless they are told
otherwise: scvi-tools 1.4 does so for `accelerator="auto"`. Such a run would end without a word.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import backward_engine, first_use, internals
from mpsshim.recording import events, gpu_use


def apply(edits: Edits) -> None:
    first_use.watch(edits)
    edits.when(facts.TENSOR_IS_ON_GPU, lambda edits: gpu_use.note_tensor())
    edits.optional("training", lambda part: backward_engine.run_inside(part, _note_backward))
    gpu_use.start_watching()
    edits.on_undo(gpu_use.stop_watching)


def probe() -> None:
    torch.ones((), requires_grad=True).backward()
    assert gpu_use.trained_on_cpu_alone(events.notes()), "training on the CPU goes unnoticed"


def _note_backward(outputs: Sequence[Any]) -> None:
    """A subclass says nothing of the device: it may be hosted, or stand in while torch compiles."""
    if outputs and type(loss := outputs[0]) is Tensor:
        with internals.without_torch_function():
            on_gpu, on_cpu = loss.is_mps, loss.is_cpu
        if on_gpu or on_cpu:
            gpu_use.note_training(on_gpu)
