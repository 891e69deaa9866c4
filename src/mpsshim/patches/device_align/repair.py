"""Make one call again with its operands on one device, and record the strays."""

from typing import Any

import torch
from torch import Tensor

from ... import callsites, events
from ..shared import conversion, operands
from ..shared.operands import Args, Kwargs
from . import copies, naming, rule

PATCH = "device_align"
# Where these keep the statistics that they update without being in-place ops.
_RUNNING_STATS = {"batch_norm": (3, 4), "instance_norm": (3, 4), "native_batch_norm": (3, 4)}
# Arguments that torch wants on the CPU wherever the data is.
_STAY = {"ctc_loss": (2, 3), "tensor_split": (1,)}
_PACKED = ("lstm", "gru", "rnn_tanh", "rnn_relu")

_names: dict[tuple[object, ...], tuple[str, str] | None] = {}


def is_mixed(values: Any, scalars: bool = False) -> bool:
    """A 0-dim CPU tensor may go with any device, and counts only if `scalars` is true."""
    found = operands.tensors(values)
    devices = {t.device for t in found if scalars or t.dim() or not t.is_cpu}
    return len(devices) > 1 and not any(device.type == "meta" for device in devices)


def aligned(function: Any, args: Args, kwargs: Kwargs) -> Any:
    name, targets = function.__name__, operands.targets(function, args, kwargs)
    written = {id(t) for t in targets}
    device = rule.choose(
        [
            rule.Operand(t.device, id(t) in written, _is_parameter(t))
            for t in operands.tensors((args, kwargs))
        ]
    )
    stay = {id(t) for i in _STAY.get(name, ()) for t in operands.tensors(args[i : i + 1])}
    if name in _PACKED and isinstance(args[1], Tensor) and args[1].dtype is torch.int64:
        stay.add(id(args[1]))
    stats = [t for i in _RUNNING_STATS.get(name, ()) for t in operands.tensors(args[i : i + 1])]
    written_back = [t for t in (*targets, *stats) if t.device != device]
    wide_target = targets[0].dtype if targets and targets[0].dtype in conversion.NARROW else None
    moved: dict[int, Tensor] = {}

    def bring(t: Tensor) -> Tensor:
        if t.device == device or id(t) in stay:
            return t
        if id(t) not in moved:
            cached = not any(t is other for other in written_back)
            moved[id(t)] = place(t, device, cached=cached)
            if wide_target and t.is_mps and conversion.WIDE.get(t.dtype) is wide_target:
                moved[id(t)] = moved[id(t)].to(wide_target)  # it stood in for float64
        return moved[id(t)]

    near_args, near_kwargs = operands.map_tensors(bring, (args, kwargs))
    result = function(*near_args, **near_kwargs)
    for t in written_back:
        operands.write(t if id(t) in written else t.data, moved[id(t)].to(t.device))
    originals = {id(moved[id(t)]): t for t in written_back}
    return operands.map_tensors(lambda t: originals.get(id(t), t), result) if originals else result


def place(
    stray: Tensor, device: torch.device, part: Tensor | None = None, cached: bool = True
) -> Tensor:
    """A stray tensor, or the `part` that was read from it, on the device."""
    if cached and part is None:
        result, copied = copies.copy_on(stray, device, PATCH)
    else:
        result, copied = conversion.move(stray if part is None else part, device, PATCH), True
    name, holder = _name(stray) or (None, "it")
    events.record(
        PATCH,
        "moved",
        f"moved from {stray.device} to {device}",
        nbytes=operands.nbytes(result) if copied else 0,
        name=name,
        advice=f"to fix it, create {holder} on {device} or move it there with .to('{device}')",
    )
    return result


def _is_parameter(t: Tensor) -> bool:
    return isinstance(t if t._base is None else t._base, torch.nn.Parameter)


def _name(t: Tensor) -> tuple[str, str] | None:
    """Looked for once a line, since it means searching the callers' variables."""
    key = (callsites.locate(), t.dim(), tuple(t.shape) if _is_parameter(t) else None)
    if key not in _names:
        _names[key] = naming.name_of(t)
    return _names[key]
