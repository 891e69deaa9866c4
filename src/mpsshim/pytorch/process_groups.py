"""How `torch.distributed` works inside: its ops, their operands, and a group's backends."""

import enum
import weakref
from typing import Any

import torch

from mpsshim.pytorch.internals import find, place
from mpsshim.pytorch.operands import CPU, MPS

NEW_GROUP = place("distributed", "distributed.distributed_c10d:_new_process_group_helper")
DEVICE_MODULE = place("distributed", "distributed.device_mesh:_get_device_handle")
Future = find("distributed", ":_C.Future")  # what `Work.get_future` returns
_world = find("distributed", "distributed.distributed_c10d:_world")
_get_backend = find("distributed", "distributed:ProcessGroup._get_backend")
_register_backend = find("distributed", "distributed:ProcessGroup._register_backend")
_device_types = find("distributed", "distributed:ProcessGroup._device_types")
# Each group that `share_gloo` has served, with the handles of its backends.
# Older releases destroy a group with the GIL held, and wait for gloo's threads, one of which may need
# the GIL to free a staged tensor. A backend's own handle lets go of the GIL, so it must die last.
gloo_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class Kind(enum.Enum):
    """What a call does with the tensors of its first argument. Any others are only read."""

    REDUCE = enum.auto()  # reads and writes them
    BROADCAST = enum.auto()  # reads them on the root, and writes them on the other ranks
    COLLECT = enum.auto()  # writes them
    SEND = enum.auto()
    RECEIVE = enum.auto()


# The dispatcher's ops, which C++ callers such as DistributedDataParallel's reducer reach.
OPS = {
    Kind.REDUCE: "allreduce_ allreduce_coalesced_ reduce_",
    Kind.BROADCAST: "broadcast_",
    Kind.COLLECT: """allgather_ _allgather_base_ allgather_coalesced_
        allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_
        reduce_scatter_tensor_coalesced_ gather_ scatter_ alltoall_ alltoall_base_""",
    Kind.SEND: "send",
    Kind.RECEIVE: "recv_ recv_any_source_",
}
# The methods of `ProcessGroup` that call those ops. No release has all of these names.
METHODS = {
    Kind.REDUCE: "allreduce allreduce_coalesced reduce",
    Kind.BROADCAST: "broadcast",
    Kind.COLLECT: """allgather _allgather_base all_gather_single allgather_coalesced
        allgather_into_tensor_coalesced all_gather_single_coalesced reduce_scatter
        _reduce_scatter_base reduce_scatter_single reduce_scatter_tensor_coalesced
        reduce_scatter_single_coalesced gather scatter alltoall alltoall_base all_to_all_single""",
    Kind.SEND: "send",
    Kind.RECEIVE: "recv recv_anysource",
}


def existing_groups() -> list[Any]:
    return list(_world.pg_map)


def share_gloo(group: Any) -> bool:
    """Give a group's gloo backend both the CPU and MPS. False if either has another, or neither one."""
    present = {device.type for device in _device_types.__get__(group)}
    backends = [_get_backend(group, device) for device in (CPU, MPS) if device.type in present]
    if not backends or any(backend.name() != "gloo" for backend in backends):
        return False
    for device in (CPU, MPS):
        if device.type not in present:
            gloo = torch.distributed.ProcessGroup.BackendType.GLOO
            _register_backend(group, device, gloo, backends[0])
    gloo_groups[group] = backends
    return True
