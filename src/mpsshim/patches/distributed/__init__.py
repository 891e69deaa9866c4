"""`torch.distributed` works on MPS tensors: they are staged on the CPU for PyTorch's gloo backend.

Without it, in every release: "The operator 'c10d::allreduce_' is not currently implemented for the
MPS device", even with one process (https://github.com/ultralytics/ultralytics/pull/15701).
Until a process group is made, the patch is one wrapper.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, process_groups


def unneeded() -> str | None:
    return None if dist.is_available() and dist.is_gloo_available() else "this torch has no gloo"


def apply(edits: Edits) -> None:
    internals.require("distributed", "Python kernels")

    @functools.cache
    def install() -> None:
        edits.optional("collectives", _install)

    edits.wrap(*process_groups.NEW_GROUP, functools.partial(_new_group, install))
    for group in process_groups.existing_groups():
        _serve(install, group)


def _install(edits: Edits) -> None:
    from mpsshim.patches.distributed import calls, pending  # not at `import torch`

    pending.install(edits)
    calls.install(edits)
    edits.wrap(*process_groups.DEVICE_MODULE, _device_module)


def _device_module(find: Function, /, device_type: str = "cuda") -> Any:
    """A device mesh would choose each rank's GPU through functions that `torch.mps` lacks."""
    return None if device_type == "mps" else find(device_type)


def _new_group(install: Callable[[], None], make: Function, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(kwargs.get("device_id"), "type", None) == "mps":
        kwargs["device_id"] = None  # it asks for an early connection, which gloo always makes
    group, store = make(*args, **kwargs)
    _serve(install, group)
    return group, store


def _serve(install: Callable[[], None], group: object) -> None:
    """A rank that is not in a new group gets a number in its place."""
    if isinstance(group, dist.ProcessGroup) and process_groups.share_gloo(group):
        install()


def probe() -> None:
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        gathered = [torch.zeros(2, device="mps")]
        dist.all_gather(gathered, torch.ones(2, device="mps"))
        assert gathered[0].tolist() == [1, 1]
    finally:
        dist.destroy_process_group()
