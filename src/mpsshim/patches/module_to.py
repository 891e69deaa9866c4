"""A module with float64 or complex128 state moves to MPS; sparse buffers that cannot, stay.

Without it: "Cannot convert a MPS Tensor to float64 dtype" from `Module.to`, in every torch release.
Reported in https://github.com/pyro-ppl/pyro/issues/3437 (cell2location).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import events, settings
from ..edits import Edits
from .shared import conversion, tensor_types
from .shared.conversion import NARROW
from .shared.damage import checked_cast

_PATCH = "module_to"
Device = torch.device | None
DtypeFor = Callable[[Tensor], torch.dtype]


def apply(edits: Edits) -> None:
    edits.wrap(nn.Module, "to", _to)
    edits.wrap(nn.Module, "to_empty", _to_empty)
    edits.wrap(nn.Module, "double", _double)
    edits.wrap(nn.Module, "type", _type)


def probe() -> None:
    layer = nn.Linear(2, 1).double()
    weights = layer.weight.tolist()
    torch.testing.assert_close(layer.to("mps").weight.cpu(), torch.tensor(weights))


def _to(to: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)

    def dtype_for(t: Tensor) -> torch.dtype:
        return dtype if dtype and (t.is_floating_point() or t.is_complex()) else t.dtype

    valid = dtype is None or dtype.is_floating_point or dtype.is_complex
    if not (valid and _needs_help(module, device, dtype)):
        return to(module, *args, **kwargs)
    return _convert(module, device, dtype_for, memory_format)


def _double(double: Any, module: nn.Module, /) -> Any:
    if not _needs_help(module, None, torch.float64):
        return double(module)
    return _convert(module, None, lambda t: torch.float64 if t.is_floating_point() else t.dtype)


def _type(type_: Any, module: nn.Module, /, dst_type: Any) -> Any:
    kind, dtype = tensor_types.parse(dst_type)
    device = torch.device(kind) if kind else None
    if dtype is None or kind == "cuda" or not _needs_help(module, device, dtype):
        return type_(module, dst_type)
    return _convert(module, device, lambda t: dtype)


def _to_empty(to_empty: Any, module: nn.Module, /, *, device: Any, recurse: bool = True) -> Any:
    target = None if device is None else torch.device(device)
    if not _needs_help(module, target, None):
        return to_empty(module, device=device, recurse=recurse)
    names = _names(module)

    def empty(t: Tensor) -> Tensor:
        result = torch.empty_like(t, device=target, dtype=NARROW.get(t.dtype, t.dtype))
        if t.dtype in NARROW:
            conversion.record(_PATCH, t.dtype, result, "data", names.get(id(t)))
        return result

    return module._apply(empty, recurse=recurse)


def _needs_help(module: nn.Module, device: Device, dtype: torch.dtype | None) -> bool:
    if device is not None and device.type == "mps":
        troublesome = (t.dtype in NARROW or t.layout is not torch.strided for t in _state(module))
        return dtype in NARROW or any(troublesome)
    return dtype in NARROW and any(t.is_mps for t in _state(module))


def _convert(
    module: nn.Module, device: Device, dtype_for: DtypeFor, memory_format: Any = None
) -> Any:
    """One tensor at a time, through `_apply`, which keeps each parameter's identity."""
    names = _names(module)

    def narrows(t: Tensor) -> bool:
        return (device or t.device).type == "mps" and dtype_for(t) in NARROW

    if settings.strict("precision"):  # refuse before anything has been converted
        for t in filter(narrows, _state(module)):
            checked_cast(t.detach(), NARROW[dtype_for(t)], names.get(id(t)))

    def convert(t: Tensor) -> Tensor:
        dtype, name = dtype_for(t), names.get(id(t))
        options = {"memory_format": memory_format} if memory_format and t.dim() in (4, 5) else {}
        if nn.parameter.is_lazy(t):
            return t.to(device, NARROW[dtype] if narrows(t) else dtype)
        if narrows(t) and t.is_mps and t.dtype is NARROW[dtype]:
            conversion.record(_PATCH, dtype, t, "requested", name)
            return t.to(**options) if options else t
        if narrows(t):
            return conversion.to_mps(t, dtype, NARROW[dtype], _PATCH, name, **options)
        if t.is_mps and dtype in NARROW:
            return conversion.to_cpu(t, dtype, _PATCH, name, **options)
        return t.to(device, dtype, **options)

    def convert_or_leave(t: Tensor) -> Tensor:
        try:
            return convert(t)
        except NotImplementedError:
            if t.layout is torch.strided or isinstance(t, nn.Parameter):
                raise
        what = "a sparse buffer stayed on the CPU"
        events.record(_PATCH, "workaround", what, name=names.get(id(t)))
        return t

    return module._apply(convert_or_leave)


def _state(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _names(module: nn.Module) -> dict[int, str]:
    return {id(t): name for name, t in (*module.named_parameters(), *module.named_buffers())}
