"""Copy tensors between the CPU and the real device, and count that.

A copy is never reused. torch does not count every write in a tensor's version, so only its values
can tell whether a copy is still right.
"""

import torch
from torch import Tensor

from mpsshim.dtypes.hosted import lineage
from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import plain_to
from mpsshim.pytorch.operands import CPU, MPS
from mpsshim.recording import float64_work


def download(t: Tensor) -> Tensor:
    """A new CPU copy of a device tensor."""
    copy = plain_to(t, CPU, copy=True)  # in a trace, the flag tells it from the program's own move
    float64_work.record("moved", float64_work.DOWNLOADED, operands.nbytes(copy))
    float64_work.estimate_gpu_work()
    return lineage.marked(copy, is_hosted=True)


def upload(t: Tensor) -> Tensor:
    """A new device copy of a CPU tensor."""
    count_upload(t)
    return lineage.marked(plain_to(t, MPS), is_hosted=False)


def count_upload(t: Tensor) -> None:
    float64_work.record("moved", float64_work.UPLOADED, operands.nbytes(t))


def on_cpu(t: Tensor) -> Tensor:
    """A download of a device tensor; any other tensor as it is."""
    return download(t) if t.is_mps else t


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Whether two dense CPU tensors hold the same values, where a NaN is equal to itself."""
    flat = (t.detach().resolve_conj().resolve_neg().contiguous().view(-1) for t in (a, b))
    return torch.equal(*(t.as_strided(t.shape, (1,)).view(torch.uint8) for t in flat))
