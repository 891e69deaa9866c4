"""Which layouts this torch cannot put on MPS. The `sparse` patch has those tensors hosted."""

import torch
from torch import Tensor

from mpsshim.base import settings
from mpsshim.base.exceptions import StrictError
from mpsshim.pytorch import quirks
from mpsshim.pytorch.internals import plain_to
from mpsshim.pytorch.operands import CPU
from mpsshim.recording import callsites, float64_work

hosted_by: str | None = None  # the patch that has such tensors hosted, while it is applied


def mps_has(layout: torch.layout | None) -> bool:
    """Whether MPS has this layout. It has jagged, which is a Python subclass round dense tensors."""
    is_dense = layout in (None, torch.strided, torch.jagged)
    return is_dense or (layout is torch.sparse_coo and quirks.mps_has_coo())


def mps_can_hold(t: Tensor) -> bool:
    return t.layout is torch.jagged if t.is_nested else mps_has(t.layout)


def must_be_hosted(t: Tensor) -> bool:
    return bool(hosted_by) and not mps_can_hold(t)


def copy_on_cpu(t: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of a sparse CPU tensor. The backward of `to` refuses the dense gradient of `t @ x`."""
    return t.clone() if dtype is t.dtype else plain_to(t, CPU, dtype)


def note_hosting() -> None:
    """Record that a tensor is about to be hosted for its layout, or refuse it under `strict`."""
    if settings.strict("cpu"):
        file, line = callsites.locate()[0]
        raise StrictError(f"MPSSHIM_STRICT=cpu: the sparse tensor at {file}:{line} needs the CPU")
    float64_work.note_sparse()
