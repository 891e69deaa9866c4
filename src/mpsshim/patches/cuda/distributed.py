"""`torch.distributed` as it is written for CUDA: NCCL means gloo, and all ranks share the one GPU.

The `distributed` patch then carries the MPS tensors.
"""

import inspect
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from mpsshim.patches.cuda.devices import PATCH, is_cuda, refuse, translate
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.recording import events
from mpsshim.recording.callers import FRAMEWORKS, caller


def install(edits: Edits) -> None:
    if not dist.is_available():
        return
    for name in ("init_process_group", "new_group"):
        edits.wrap(dist, name, _new_group)
    edits.wrap(dist, "all_reduce", _all_reduce)
    edits.wrap(nn.SyncBatchNorm, "forward", _synchronized_norm)
    edits.wrap(dist, "is_nccl_available", _is_nccl_available)
    edits.wrap(nn.parallel.DistributedDataParallel, "__init__", _data_parallel)


def _new_group(make: Function, /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(make).bind(*args, **kwargs)
    given = call.arguments
    backend = str(given.get("backend")).lower()
    if type(given.get("device_id")) is int or is_cuda(given.get("device_id")):
        translate(given["device_id"])
        given["device_id"] = None  # it asks for an early connection, which gloo always makes
    if "nccl" in backend or "cuda:" in backend:
        given["backend"] = "gloo"
        if "pg_options" in given:
            given["pg_options"] = None
        events.record(PATCH, "workaround", "NCCL was read as gloo")
    elif given.get("backend") is None and not dist.is_initialized():
        given["backend"] = "gloo"
    return make(*call.args, **call.kwargs)


def _all_reduce(reduce: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Average by dividing first, as NCCL does. Older releases of gloo have no `ReduceOp.AVG`."""
    if (args[1] if len(args) > 1 else kwargs.get("op")) != dist.ReduceOp.AVG:
        return reduce(*args, **kwargs)
    given = inspect.signature(reduce).bind(*args, **kwargs).arguments
    if (
        given["tensor"].is_floating_point()
        and (ranks := dist.get_world_size(given.get("group"))) > 0
    ):
        given["tensor"].data.div_(ranks)
        given["op"] = dist.ReduceOp.SUM
    return reduce(**given)


def _synchronized_norm(forward: Function, norm: nn.SyncBatchNorm, /, input: Tensor) -> Any:
    """torch refuses MPS here even for one rank, which has nothing to synchronize."""
    if not (norm.training and dist.is_initialized()):
        return forward(norm, input)
    if dist.get_world_size(norm.process_group) == 1:
        return super(nn.SyncBatchNorm, norm).forward(input)
    if input.is_mps:
        refuse("SyncBatchNorm cannot join several ranks on MPS; use one rank, or plain batch norm")
    return forward(norm, input)


def _is_nccl_available(is_available: Function, /) -> Any:
    return caller() not in FRAMEWORKS or is_available()


def _data_parallel(
    init: Function,
    wrapper: Any,
    /,
    module: nn.Module,
    device_ids: Any = None,
    output_device: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    if device_ids:
        device_ids = [_index(device) for device in device_ids]
    init(wrapper, module, device_ids, _index(output_device), *args, **kwargs)


def _index(device: Any) -> Any:
    """0 for a CUDA device; anything else as it is."""
    return device if translate(device) is device else 0
