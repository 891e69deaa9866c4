"""What the policy asks of hosting: keep a tensor on the CPU. It may be called in any state."""

from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes import modes
from mpsshim.dtypes.hosted import layouts, op_table, placement, transfers
from mpsshim.dtypes.hosted.hooks import set_data
from mpsshim.dtypes.hosted.tensor import Hosted, host
from mpsshim.dtypes.request import Request
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import operands, signatures
from mpsshim.pytorch.operands import CPU, MPS, Args, Kwargs
from mpsshim.pytorch.subclasses import without_subclasses
from mpsshim.recording import float64_work


def to_mps(t: Tensor, request: Request, **options: Any) -> Tensor:
    """`t.to("mps", request.dtype)` as a new hosted tensor."""
    float64_work.note_float64(modes.chooser())
    with without_subclasses():
        result = op_table.convert(t, MPS, request.dtype, **options)
        float64_work.count_op(operands.nbytes(result))
    return result


def of_layout(t: Tensor, dtype: torch.dtype, is_new: bool = False) -> Tensor:
    """A sparse or nested CPU tensor as a hosted one: a copy, unless nobody else holds it."""
    with without_subclasses():
        is_ready = is_new and dtype is t.dtype
        result = placement.host_or_upload(t if is_ready else layouts.copy_on_cpu(t, dtype))
        float64_work.count_op(operands.nbytes(result))
    return result


def host_in_place(leaf: Tensor) -> None:
    """Move a leaf on the device, with its gradient, to the CPU. It keeps its identity."""
    with without_subclasses():
        gradient, leaf.grad = leaf.grad, None
        set_data(leaf, host(transfers.download(leaf.detach())))
        leaf.grad = None if gradient is None else transfers.download(gradient)


def call_on_cpu(function: Function, args: Args, kwargs: Kwargs, hosts_result: bool = True) -> Any:
    with without_subclasses():
        return placement.run_on_cpu(function, args, kwargs, hosts_result)


def call(function: Function, args: Args, kwargs: Kwargs, request: Request) -> Any:
    """Make a call whose `dtype` argument, given or implied, is float64 or complex128."""
    float64_work.note_float64(modes.chooser())
    name = signatures.plain_name(operands.name_of(function))
    if signatures.is_factory(name) or "device" in kwargs:
        kwargs = {**kwargs, "device": CPU}
        if not any(arg is request.dtype for arg in args):
            kwargs["dtype"] = request.dtype
    with without_subclasses():
        if signatures.is_like_its_operand(name) and args and args[0].is_mps:
            args = (torch.empty_like(args[0], device=CPU), *args[1:])  # its values are not read
        return placement.run_on_cpu(function, args, kwargs)


def promote(function: Function, args: Args, kwargs: Kwargs, request: Request) -> Any:
    """Make a call whose operands promote to float64, although none on MPS is float64."""
    float64_work.note_float64(modes.chooser())
    return call_on_cpu(function, args, kwargs)


def from_hosted_data(function: Function, data: Hosted, args: Args, kwargs: Kwargs) -> Any:
    """Call `torch.tensor`, `as_tensor` or `asarray` on a hosted tensor, which C++ sees on the CPU."""
    device = torch.device(kwargs.get("device") or MPS)
    with without_subclasses():
        result = function(*args, **{**kwargs, "device": CPU})
        if device.type == "mps":
            return placement.host_or_upload(result)
        return result.to(device, copy=operands.share_memory(result, data))


def from_hosted_values(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Build a sparse tensor of hosted values. Its indices may be on the device."""
    on_mps = torch.device(kwargs.get("device") or MPS).type == "mps"
    return call_on_cpu(function, args, {**kwargs, "device": CPU}, hosts_result=on_mps)
