"""Make `mps` mean the CPU, for the reference. These wrappers lie inside those of the `cuda` patch."""

from typing import Any

import torch
from torch import Tensor

from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, operands, quirks, schemas
from mpsshim.recording import callers


def install(edits: Edits) -> None:
    edits.rank = -1
    second = _with_cpu_at(1, "device")
    for owner, name in schemas.taking("device"):
        edits.wrap(owner, name, second if name == "to" else _with_cpu_at(None, "device"))
    edits.wrap(Tensor, "new", _with_cpu_at(None, "device"))
    edits.wrap(*internals.DEFAULT_DEVICE_CONTEXT, second)
    edits.wrap(torch.amp.GradScaler, "__init__", second)
    edits.wrap(torch.serialization, "default_restore_location", _with_cpu_at(1, "location"))
    edits.wrap_if_present(torch.jit, "load", _with_cpu_at(1, "map_location"))
    edits.wrap(torch.UntypedStorage, "mps", lambda _, storage: storage)
    open_file = _with_cpu_at(2, "device")
    edits.when_imported("safetensors", lambda module: edits.wrap(module, "safe_open", open_file))
    if quirks.autocast_supports_mps():
        _cover_autocast(edits)


def say_cuda(edits: Edits) -> None:
    """Under the `cuda` patch the GPU's tensors say `is_cuda`, and a program must take one branch."""
    edits.set(Tensor, "is_cuda", property(lambda t: callers.caller() not in callers.FRAMEWORKS))


def _cover_autocast(edits: Edits) -> None:
    """`autocast(x.device.type)` names the CPU here, and must get the GPU's dtype."""
    edits.wrap(torch.autocast, "__init__", _with_cpu_at(1, "device_type"))
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        edits.wrap(torch, name, _with_cpu_at(0, "device_type"))
    before = torch.get_autocast_dtype("cpu")
    edits.on_undo(lambda: torch.set_autocast_dtype("cpu", before))
    torch.set_autocast_dtype("cpu", torch.float16)


def _with_cpu_at(position: int | None, keyword: str) -> Function:
    def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if keyword in kwargs:
            kwargs[keyword] = _renamed(kwargs[keyword])
        elif position is not None and position < len(args):
            args = (*args[:position], _renamed(args[position]), *args[position + 1 :])
        return function(*args, **kwargs)

    return call


def _renamed(device: Any) -> Any:
    """A number is an index of the machine's accelerator."""
    return "cpu" if operands.names_mps(device) or type(device) is int else device
