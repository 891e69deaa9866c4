"""Wrap the calls that move a sparse or nested tensor to MPS, or make one there."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from mpsshim.dtypes import policy
from mpsshim.dtypes.hosted import layouts
from mpsshim.dtypes.hosted.tensor import is_hosted
from mpsshim.patching import proxies
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import arguments, internals, operands, quirks
from mpsshim.pytorch.operands import CPU, MPS, Args, Kwargs

PATCH = "sparse"
_COMPRESSED = ("csr", "csc", "bsr", "bsc")
_STRIDED = torch.strided


def install(edits: Edits) -> None:
    edits.wrap(Tensor, "to", _to)
    for name in ("coo", *_COMPRESSED, "compressed"):
        edits.wrap(torch, f"sparse_{name}_tensor", functools.partial(_construct, name == "coo"))
    for name in ("nested_tensor", "as_nested_tensor"):
        edits.wrap(torch.nested, name, _nest)
    for name in ("zeros", "empty", "zeros_like", "empty_like"):
        edits.wrap(torch, name, _with_layout)
    edits.wrap(Tensor, "to_sparse", _to_sparse)
    for name in _COMPRESSED:
        edits.wrap(Tensor, f"to_sparse_{name}", _compress)
    edits.wrap(torch.sparse, "spdiags", _diagonals)


def _to(to: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if has_torch_function_unary(t) or (t.layout is _STRIDED and not t.is_nested):
        return to(t, *args, **kwargs)
    asked = arguments.parse_to(args, kwargs)
    if asked is None or layouts.mps_can_hold(t) or not operands.names_mps(asked.device):
        return to(t, *args, **kwargs)
    return policy.convert(t, MPS, asked.dtype, named=asked.named)


def _construct(is_coo: bool, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """torch reads a hosted operand's device in C++, so even a COO tensor of those is made here."""
    has_hosted = any(map(is_hosted, operands.tensors((args, kwargs))))
    if (is_coo and quirks.mps_has_coo() and not has_hosted) or not _is_for_mps(args, kwargs):
        return function(*args, **kwargs)
    return _made_on_cpu(function, args, {**kwargs, "device": CPU})


def _nest(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip(("dtype", "device", "layout"), args[1:], strict=False)) | kwargs
    if named.get("layout") is torch.jagged or not _is_for_mps(args[:1], named):
        return function(*args, **kwargs)
    return _made_on_cpu(function, args[:1], {**named, "device": CPU})


def _with_layout(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if "layout" not in kwargs or layouts.mps_has(kwargs["layout"]) or not _is_for_mps(args, kwargs):
        return function(*args, **kwargs)
    return _made_on_cpu(function, args, {**kwargs, "device": CPU})


def _to_sparse(function: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if layouts.mps_has(kwargs.get("layout") or torch.sparse_coo):
        return function(t, *args, **kwargs)
    return _compress(function, t, *args, **kwargs)


def _compress(function: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if has_torch_function_unary(t) or not t.is_mps:
        return function(t, *args, **kwargs)
    return _made_on_cpu(function, (t, *args), kwargs)


def _diagonals(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Only the CPU has a kernel for it."""
    if not any(t.is_mps for t in operands.tensors((args, kwargs))):
        return function(*args, **kwargs)
    return _made_on_cpu(function, args, kwargs)


def _is_for_mps(args: Args, kwargs: Kwargs) -> bool:
    """A default device needs no look: torch makes the call again with that `device`."""
    if (device := kwargs.get("device")) is not None:
        return operands.names_mps(device)
    found = list(operands.tensors((args, kwargs)))
    if any(map(is_hosted, found)):
        return True
    with internals.without_torch_function():
        return any(t.is_mps for t in found)


def _made_on_cpu(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Make the tensor on the CPU, and move it. Both steps are differentiable."""
    is_leaf = kwargs.get("requires_grad", False)
    has_exact_values = any(is_hosted(t) for t in operands.tensors((args, kwargs)))
    args, kwargs = operands.map_tensors(Tensor.cpu, (args, kwargs))
    made = proxies.original(function)(*args, **kwargs)
    moved = policy.move_sparse(made.detach() if is_leaf else made, PATCH, keep=has_exact_values)
    return moved.requires_grad_() if is_leaf else moved
