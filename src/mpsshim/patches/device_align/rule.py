"""Which device a call with mixed operands runs on. It is about devices, not about MPS."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Operand(NamedTuple):
    device: torch.device
    is_written: bool = False
    is_parameter: bool = False


def choose(operands: Sequence[Operand]) -> torch.device:
    """A target keeps its device; an accelerator beats the CPU; parameters go to the activations;
    ties go to the first operand."""
    return min(
        operands, key=lambda o: (not o.is_written, o.device.type == "cpu", o.is_parameter)
    ).device
