"""`torch.distributed` as it is written for CUDA: NCCL means gloo, and all ranks share the one GPU.

The `distributed` patch then carries the MPS tensors.
"""

import inspect
from typing import Any

import torch.distributed as dist
from torch import nn

from mpsshim.patches.cuda.devices import FRAMEWORKS, PATCH, caller, is_cuda, translate
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.recording import events


def install(edits: Edits) -> None:
    if not dist.is_available():
        return
    for name in ("init_process_group", "new_group"):
        edits.wrap(dist, name, _new_group)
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
