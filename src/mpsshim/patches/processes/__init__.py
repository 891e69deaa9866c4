"""MPS tensors pass to and from worker processes, as copies.

Without it: "_share_filename_: only available on CPU", in every torch release, and a crash or a hang
in a forked child. Reported in https://github.com/pytorch/rl/issues/2858.
"""

from multiprocessing.reduction import ForkingPickler

import torch

from mpsshim.patches.processes import (
    dask,
    forks,
    loaders,
    pickling,
    receivers,
    senders,
    shared_memory,
)
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import first_use, internals, workers


def apply(edits: Edits) -> None:
    internals.require(workers.PART)
    pickling.install(edits)
    shared_memory.install(edits)
    senders.install(first_use.deferred(edits))
    receivers.install(edits)
    loaders.install(edits)
    dask.install(edits)
    internals.optional(edits, "Python kernels", forks.install)


def probe() -> None:
    sent = torch.tensor([0.5, 2.0], device="mps")
    received = ForkingPickler.loads(ForkingPickler.dumps(sent))
    assert received.is_mps and received.tolist() == [0.5, 2.0]
