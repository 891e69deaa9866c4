"""Read a CUDA device as MPS, and tell whose code is asking."""

import multiprocessing
import os
from typing import Any, NoReturn

import torch

from mpsshim.pytorch.operands import MPS
from mpsshim.recording import events

PATCH = "cuda"
_WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE")


def is_cuda(device: Any) -> bool:
    if isinstance(device, str):
        return device == "cuda" or device.startswith("cuda:")
    return type(device) is torch.device and device.type == "cuda"


def translate(device: Any) -> Any:
    """MPS for a CUDA device or a bare index; anything else as it is."""
    if type(device) is not int and not is_cuda(device):
        return device
    require_first(device)
    events.record(PATCH, "moved", "cuda was read as mps", message="cuda")
    return MPS


def require_first(device: Any) -> None:
    """Refuse a second GPU, except to a rank: each names its own, and they share the one."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index > 0 and not _is_one_of_several_ranks():
        refuse(f"cuda:{index} was asked for, but a Mac has one GPU; use cuda:0")


def _is_one_of_several_ranks() -> bool:
    """Whether its group says so or, since it may choose its GPU first, its launcher's marks do."""
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size() > 1
    sizes = (os.environ.get(name, "") for name in _WORLD_SIZES)
    is_launched = any(size.isdecimal() and int(size) > 1 for size in sizes)
    return is_launched or multiprocessing.parent_process() is not None  # as under `mp.spawn`


def refuse(why: str) -> NoReturn:
    raise RuntimeError(f"mpsshim runs this CUDA code on MPS (MPSSHIM_CUDA=1): {why}")
