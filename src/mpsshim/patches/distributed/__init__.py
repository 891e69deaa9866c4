"""`torch.distributed` works on MPS tensors: they are staged on the CPU for PyTorch's gloo backend.

Without it, in every release: "The operator 'c10d::allreduce_' is not currently implemented for the
MPS device", even with one process (https://github.com/ultralytics/ultralytics/pull/15701).
Until a process group is made, the patch is one wrapper.
"""

import os
import sys

import torch
import torch.distributed as dist

from mpsshim.patches.distributed import groups
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals


def unneeded() -> str | None:
    return None if dist.is_available() and dist.is_gloo_available() else "this torch has no gloo"


def apply(edits: Edits) -> None:
    internals.require("distributed", "Python kernels")
    groups.install(edits)


def probe() -> None:
    # On the host name's address, gloo can bring up the firewall's prompt or wait for DNS.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        gathered = [torch.zeros(2, device="mps")]
        dist.all_gather(gathered, torch.ones(2, device="mps"))
        assert gathered[0].tolist() == [1, 1]
    finally:
        dist.destroy_process_group()
