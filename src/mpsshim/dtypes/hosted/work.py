"""Record what ran in float64 on the CPU, and what crossed to and from the device."""

import torch
from torch import Tensor

from mpsshim.dtypes import modes
from mpsshim.pytorch import operands
from mpsshim.recording import events, float64_work
from mpsshim.recording.float64_work import PATCH


def count_crossing(t: Tensor, to_cpu: bool) -> None:
    what = float64_work.DOWNLOADED if to_cpu else float64_work.UPLOADED
    events.record(PATCH, "moved", what, nbytes=operands.nbytes(t))
    if to_cpu:
        count_device_round()


def count_device_round() -> None:
    """Note that the GPU has done a piece of work, and how much memory it had to work on."""
    float64_work.note_device_round(torch.mps.current_allocated_memory())


def note_chooser() -> None:
    """Say in the report which patch chose `exact`, if one did."""
    if patch := modes.chooser():
        float64_work.note_chooser(patch)
