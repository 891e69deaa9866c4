"""Wrap the calls that make a sparse or nested tensor on MPS. The policy sees to `Tensor.to`."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from mpsshim.dtypes import policy
from mpsshim.dtypes.entry import checkpoints
from mpsshim.dtypes.hosted import layouts, shared_values, transfers
from mpsshim.dtypes.hosted.tensor import Hosted, is_hosted
from mpsshim.dtypes.request import DOUBLES
from mpsshim.patching import proxies
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use, internals, operands, quirks
from mpsshim.pytorch.operands import CPU, Args, Kwargs
from mpsshim.pytorch.subclasses import without_subclasses
from mpsshim.recording import float64_work

PATCH = "sparse"
_COMPRESSED = ("csr", "csc", "bsr", "bsc")


def install(edits: Edits) -> None:
    for name in ("nested_tensor", "as_nested_tensor"):  # `first_use` does not watch these two
        edits.wrap(torch.nested, name, _nest)
    later = first_use.deferred(edits)
    for name in ("coo", *_COMPRESSED, "compressed"):
        later.wrap(torch, f"sparse_{name}_tensor", functools.partial(_construct, name == "coo"))
    for name in ("zeros", "empty", "zeros_like", "empty_like", "tensor", "as_tensor", "asarray"):
        later.wrap(torch, name, _make)
    later.wrap(Tensor, "to_sparse", _to_sparse)
    for name in _COMPRESSED:
        later.wrap(Tensor, f"to_sparse_{name}", _compress)
    later.wrap(torch.sparse, "spdiags", _diagonals)


def _construct(is_coo: bool, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Build a sparse tensor where its values say that they are, which C++ would not see."""
    position = 1 if is_coo else 2
    values = args[position] if len(args) > position else kwargs.get("values")
    if not _is_for_mps((values,), {"device": kwargs.get("device")}):
        return function(*args, **kwargs)
    if is_coo and quirks.mps_has_coo() and not _is_double(values):
        args, kwargs = operands.map_tensors(_on_device, (args, kwargs))
        return function(*args, **kwargs)
    if checkpoints.values_are_unread():
        raise RuntimeError(
            "mpsshim: a sparse tensor in torch's old file format cannot be loaded straight onto "
            "MPS. Load the file with map_location='cpu', and then move it."
        )
    return _made_on_cpu(function, args, {**kwargs, "device": CPU}, shared=values)


def _is_double(values: Any) -> bool:
    """Whether a tensor, or an array such as scipy's, is float64 or complex128."""
    dtype = getattr(values, "dtype", None)
    return dtype in DOUBLES or getattr(dtype, "char", None) in ("d", "D")


def _on_device(t: Tensor) -> Tensor:
    if not is_hosted(t):
        return t
    with without_subclasses():
        return transfers.upload(t)


def _make(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Host a new tensor whose layout MPS lacks: one that is named, or else the first operand's."""
    if (layout := kwargs.get("layout")) is not None:
        needs_hosting = not layouts.mps_has(layout) and _is_for_mps(args, kwargs)
    else:
        source = args[0] if args and "device" in kwargs else None
        needs_hosting = (
            isinstance(source, Tensor)
            and not (has_torch_function_unary(source) or layouts.mps_can_hold(source))
            and operands.names_mps(kwargs["device"])
        )
    if needs_hosting:
        return _made_on_cpu(function, args, {**kwargs, "device": CPU})
    return function(*args, **kwargs)


def _nest(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip(("dtype", "device", "layout"), args[1:], strict=False)) | kwargs
    if named.get("layout") is torch.jagged or not _is_for_mps(args[:1], named):
        return function(*args, **kwargs)
    return _made_on_cpu(function, args[:1], {**named, "device": CPU})


def _to_sparse(function: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if layouts.mps_has(kwargs.get("layout") or torch.sparse_coo):
        return function(t, *args, **kwargs)
    return _compress(function, t, *args, **kwargs)


def _compress(function: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if has_torch_function_unary(t) or not t.is_mps:
        return function(t, *args, **kwargs)
    return _made_on_cpu(function, (t, *args), kwargs)


def _diagonals(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Run `spdiags` on the CPU, which alone has a kernel for it."""
    if not any(t.is_mps for t in operands.tensors((args, kwargs))):
        return function(*args, **kwargs)
    return _made_on_cpu(function, args, kwargs)


def _is_for_mps(args: Args, kwargs: Kwargs) -> bool:
    """Whether a call names MPS, or has an operand there.

    A default device needs no look: torch makes the call again with that `device`.
    """
    if (device := kwargs.get("device")) is not None:
        return operands.names_mps(device)
    found = list(operands.tensors((args, kwargs)))
    if any(map(is_hosted, found)):
        return True
    with internals.without_torch_function():
        return any(t.is_mps for t in found)


def _made_on_cpu(function: Function, args: Args, kwargs: Kwargs, shared: object = None) -> Any:
    """Make the tensor on the CPU, and move it. Both steps are differentiable.

    `shared` is the operand whose memory torch gives to the new tensor.
    """
    float64_work.note_sparse()  # so that the downloads are counted as this patch's
    is_leaf = kwargs.get("requires_grad", False)
    found = operands.tensors((args, kwargs))
    has_exact_values = any(is_hosted(t) and t.dtype in DOUBLES for t in found)
    copies: dict[int, Tensor] = {}

    def on_cpu(t: Tensor) -> Tensor:
        if t is shared and isinstance(t, Hosted):
            return t
        copies[id(t)] = transfers.download(t) if t.is_mps else t.clone()
        return copies[id(t)]

    shared_values.refresh((args, kwargs))
    with without_subclasses():
        args, kwargs = operands.map_tensors(on_cpu, (args, kwargs))
        made = proxies.original(function)(*args, **kwargs)
        if isinstance(shared, Tensor) and shared.is_mps:
            shared_values.link(made, shared, copies[id(shared)])
    moved = policy.move_sparse(made.detach() if is_leaf else made, PATCH, keep=has_exact_values)
    return moved.requires_grad_() if is_leaf else moved
