"""Make one call with its operands on one device, and record those that moved."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from mpsshim.dtypes import policy
from mpsshim.patches.device_align import naming
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, mapping, operands
from mpsshim.pytorch.operands import Args, Kwargs
from mpsshim.recording import callsites, events

PATCH = "device_align"
# Arguments that torch wants on the CPU wherever the data is.
_STAY = {"ctc_loss": (2, 3), "tensor_split": (1,)}
_PACKED = ("lstm", "gru", "rnn_tanh", "rnn_relu")

_names: dict[tuple[object, ...], tuple[str, str] | None] = {}


def is_mixed(values: Any, scalars: bool = False) -> bool:
    """Whether tensors are on several devices. A 0-dim CPU tensor counts only with `scalars`."""
    found = operands.tensors(values)
    devices = {t.device for t in found if scalars or t.dim() or not t.is_cpu}
    return len(devices) > 1 and not any(device.type == "meta" for device in devices)


def has_cpu_operand_beside_mps(function: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call mixes MPS with a CPU tensor that is no scalar, and does not belong there."""
    found = tuple(operands.tensors((args, kwargs) if kwargs else args))
    if has_torch_function(found):  # the call is seen again when that handler makes it
        return False
    on_cpu = [t for t in found if t.is_cpu and t.dim()]
    if not (on_cpu and any(t.is_mps for t in found)):
        return False
    stay = _belong_on_cpu(function.__name__, args)
    return any(id(t) not in stay for t in on_cpu)


def choose(found: Iterable[Tensor], written: set[int]) -> torch.device:
    """The device for a call, given its operands and the ids of those that it writes.

    A target keeps its device; an accelerator beats the CPU; parameters go to the activations;
    ties go to the first operand.
    """
    return min(found, key=lambda t: (id(t) not in written, t.is_cpu, _is_parameter(t))).device


def aligned(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Make the call on the device that `choose` picks."""
    name, targets = function.__name__, operands.targets(function, args, kwargs)
    device = choose(operands.tensors((args, kwargs)), written={id(t) for t in targets})
    stay = _belong_on_cpu(name, args)
    target_dtype = targets[0].dtype if targets else None

    def bring(t: Tensor) -> Tensor:
        if t.device == device or id(t) in stay:
            return t
        moved = move(t, device)
        was_narrowed = t.is_mps and target_dtype and policy.dtype_on_mps(target_dtype) is t.dtype
        return moved.to(target_dtype) if was_narrowed else moved

    return mapping.call_on_copies(function, args, kwargs, bring)


def move(tensor: Tensor, device: torch.device, part: Tensor | None = None) -> Tensor:
    """Copy an off-device tensor, or the `part` that was read from it, to the device."""
    result = policy.move(tensor if part is None else part, device, PATCH)
    name, holder = _name(tensor) or (None, "it")
    events.record(
        PATCH,
        "moved",
        f"moved from {tensor.device} to {device}",
        nbytes=operands.nbytes(result),
        name=name,
        message="wrong-device",
        advice=f"to fix it, create {holder} on {device} or move it there with .to('{device}')",
    )
    return result


def _belong_on_cpu(name: str, args: Args) -> set[int]:
    stay = {id(t) for i in _STAY.get(name, ()) for t in operands.tensors(args[i : i + 1])}
    if name in _PACKED and isinstance(args[1], Tensor) and args[1].dtype is torch.int64:
        stay.add(id(args[1]))
    return stay


def _is_parameter(t: Tensor) -> bool:
    return isinstance(internals.base_of(t), torch.nn.Parameter)


def _name(t: Tensor) -> tuple[str, str] | None:
    """The tensor's name, looked for once a line, since that means searching variables."""
    key = (callsites.locate(), t.dim(), tuple(t.shape) if _is_parameter(t) else None)
    if key not in _names:
        _names[key] = naming.name_of(t)
    return _names[key]
