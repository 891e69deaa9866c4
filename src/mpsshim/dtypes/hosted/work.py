"""Record what ran in float64 on the CPU, and what crossed to and from the device."""

import torch
from torch import Tensor

from mpsshim.dtypes import modes
from mpsshim.pytorch import operands
from mpsshim.recording import float64_work


def count_crossing(t: Tensor, to_cpu: bool) -> None:
    what = float64_work.DOWNLOADED if to_cpu else float64_work.UPLOADED
    float64_work.record("moved", what, operands.nbytes(t))
    if to_cpu:
        estimate_gpu_work()


def estimate_gpu_work() -> None:
    """Note that the GPU has done a piece of work, and how much memory it had to work on."""
    float64_work.note_device_round(torch.mps.current_allocated_memory())


def note_chooser() -> None:
    """Note that float64 is hosted, and say in the report which patch chose that, if one did."""
    float64_work.note_float64()
    if patch := modes.chooser():
        float64_work.note_chooser(patch)
