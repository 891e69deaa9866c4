"""Let gloo serve MPS in each process group, and stage the collectives once there is such a group."""

from typing import Any

import torch.distributed as dist

from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import process_groups


def install(edits: Edits) -> None:
    edits.wrap(*process_groups.NEW_GROUP, _new_group)
    for group in process_groups.existing_groups():
        _serve(group)
    edits.when(facts.PROCESS_GROUP_EXISTS, lambda edits: edits.optional("collectives", _stage))


def _stage(edits: Edits) -> None:
    from mpsshim.patches.distributed import calls, pending  # not at `import torch`

    pending.install(edits)
    calls.install(edits)
    edits.wrap(*process_groups.DEVICE_MODULE, _device_module)


def _device_module(find: Function, /, device_type: str = "cuda") -> Any:
    """Find no module for MPS, or a device mesh would call functions that `torch.mps` lacks."""
    return None if device_type == "mps" else find(device_type)


def _new_group(make: Function, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(kwargs.get("device_id"), "type", None) == "mps":
        kwargs["device_id"] = None  # it asks for an early connection, which gloo always makes
    group, store = make(*args, **kwargs)
    _serve(group)
    return group, store


def _serve(group: object) -> None:
    """Give a group gloo for MPS. A rank that is not in a new group has a number in its place."""
    if isinstance(group, dist.ProcessGroup) and process_groups.share_gloo(group):
        facts.PROCESS_GROUP_EXISTS.establish()
