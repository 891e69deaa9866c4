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
from torch import nn

from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, process_groups, quirks

_TABLES = (nn.Embedding, nn.EmbeddingBag)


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
    if not quirks.mps_has_coo():
        edits.wrap(nn.parallel.DistributedDataParallel, "__init__", _data_parallel)


def _data_parallel(
    init: Function, wrapper: Any, /, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """Look up a row of each table whose gradient is sparse, before the reducer hooks into it.

    The `sparse` patch hosts such a table at its first use, and the reducer would lose it then.
    """
    for layer in module.modules():
        if isinstance(layer, _TABLES) and layer.sparse and layer.weight.is_mps:
            with torch.enable_grad():
                row = torch.zeros(1, dtype=torch.int64, device="mps")
                nn.functional.embedding(row, layer.weight, sparse=True)
    init(wrapper, module, *args, **kwargs)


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
        from mpsshim.patches.distributed import calls

        calls.gloo_groups.add(group)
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
