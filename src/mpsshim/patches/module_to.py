"""A module with float64 or complex128 state moves to MPS; sparse buffers that cannot, stay.

Without it: "Cannot convert a MPS Tensor to float64 dtype" from `Module.to`, in every torch release.
Reported in https://github.com/pyro-ppl/pyro/issues/3437 (cell2location).
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mpsshim.dtypes import modes, policy
from mpsshim.dtypes.hosted.tensor import is_hosted
from mpsshim.dtypes.request import DOUBLES, Request
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import arguments, first_use, internals, operands
from mpsshim.recording import events

_PATCH = "module_to"
Device = torch.device | None
DtypeFor = Callable[[Tensor], torch.dtype | None]  # None leaves the dtype as it is


def apply(edits: Edits) -> None:
    internals.require("conversions")
    internals.optional(edits, "the precision check")
    policy.prepare(edits)
    edits.wrap(nn.Module, "to", _to)
    edits.wrap(nn.Module, "to_empty", _to_empty)
    first_use.deferred(edits).wrap(nn.Module, "double", _double)
    edits.wrap(nn.Module, "type", _type)


def probe() -> None:
    layer = nn.Linear(2, 1).double()
    weights = layer.weight.tolist()
    torch.testing.assert_close(layer.to("mps").weight.cpu(), torch.tensor(weights))


def _to(to: Function, /, self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    asked = arguments.parse_to(args, kwargs)
    if asked is None or asked.copy:
        return to(self, *args, **kwargs)
    dtype = asked.dtype
    is_valid = dtype is None or dtype.is_floating_point or dtype.is_complex
    if not (is_valid and _needs_help(self, asked.device, dtype)):
        return to(self, *args, **kwargs)

    def dtype_for(t: Tensor) -> torch.dtype | None:
        return dtype if operands.is_inexact(t) else None

    is_like_exact = any(
        is_hosted(t) and t.dtype in DOUBLES for t in operands.tensors((args, kwargs))
    )
    with modes.float64("exact") if is_like_exact else contextlib.nullcontext():
        return _convert(self, asked.device, dtype_for, asked.named, asked.options)


def _double(double: Callable[[nn.Module], nn.Module], /, self: nn.Module) -> nn.Module:
    if not _needs_help(self, None, torch.float64):
        return double(self)
    return _convert(self, None, lambda t: torch.float64 if t.is_floating_point() else None)


def _type(type_: Function, /, self: nn.Module, dst_type: Any) -> Any:
    kind, dtype = arguments.parse_type(dst_type)
    device = torch.device(kind) if kind else None
    if dtype is None or kind == "cuda" or not _needs_help(self, device, dtype):
        return type_(self, dst_type)
    return _convert(self, device, lambda t: dtype)


def _to_empty(to_empty: Function, /, self: nn.Module, *, device: Any, recurse: bool = True) -> Any:
    asked = arguments.parse_to((), {"device": device})
    if asked is None or not _needs_help(self, asked.device, None):
        return to_empty(self, device=device, recurse=recurse)
    names = _names(self)

    def empty(t: Tensor) -> Any:
        if request := policy.request(t.dtype, False, _PATCH, names.get(id(t))):
            return policy.call(torch.empty_like, (t,), {"device": asked.device}, request)
        return torch.empty_like(t, device=asked.device)

    return internals.convert_state(self, empty, recurse=recurse)


def _needs_help(module: nn.Module, device: Device, dtype: torch.dtype | None) -> bool:
    state = (t for _, t in _named_state(module))
    if device is not None and device.type == "mps":
        troublesome = (t.dtype in DOUBLES or t.layout is not torch.strided for t in state)
        return dtype in DOUBLES or any(troublesome)
    return dtype in DOUBLES and any(t.is_mps for t in state)


def _convert(
    module: nn.Module,
    device: Device,
    dtype_for: DtypeFor,
    named: bool = True,
    layout: dict[str, Any] | None = None,
) -> nn.Module:
    """Convert one tensor at a time, so that each parameter keeps its identity."""
    names = _names(module)
    for name, t in _named_state(module):  # refuse before anything has been converted
        dtype = dtype_for(t) or t.dtype
        if (device or t.device).type == "mps" and dtype in DOUBLES and not is_lazy(t):
            policy.refuse_damage(t, Request(dtype, named, _PATCH, name))

    def convert(t: Tensor) -> Tensor:
        if is_lazy(t):  # it has no values, only an empty tensor that says where they will be
            with internals.without_torch_function():
                placeholder = torch.empty(0, dtype=t.dtype, device=t.device)
            t.data = convert(placeholder)
            return t
        dtype = dtype_for(t)
        options = layout if layout and t.dim() in (4, 5) else {}
        converted = policy.convert(
            t,
            device,
            dtype,
            named=named and dtype is not None,
            patch=_PATCH,
            name=names.get(id(t)),
            **options,
        )
        return t.to(device, dtype, **options) if converted is None else converted

    def convert_or_leave(t: Tensor) -> Tensor:
        try:
            return convert(t)
        except NotImplementedError:
            if t.layout is torch.strided or isinstance(t, nn.Parameter):
                raise
        what = "a sparse buffer stayed on the CPU"
        events.record(_PATCH, "workaround", what, name=names.get(id(t)))
        return t

    converted: nn.Module = internals.convert_state(module, convert_or_leave)
    return converted


def _named_state(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers, even of a module that uses those methods' names for its own."""
    yield from nn.Module.named_parameters(module)
    yield from nn.Module.named_buffers(module)


def _names(module: nn.Module) -> dict[int, str]:
    return {id(t): name for name, t in _named_state(module)}
