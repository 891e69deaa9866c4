"""Decide where a call with a hosted operand runs: where its result belongs under torch's rules."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes import narrowing
from mpsshim.dtypes.damage import checked_cast
from mpsshim.dtypes.hosted import layouts, lineage, transfers
from mpsshim.dtypes.hosted.tensor import Hosted, host
from mpsshim.dtypes.request import DOUBLES, double_of
from mpsshim.patching import proxies
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, mapping, operands, signatures, subclasses
from mpsshim.pytorch.internals import plain_to
from mpsshim.pytorch.operands import Args, Kwargs, is_inexact
from mpsshim.recording import events, float64_work

# MPS takes a 0-dim CPU operand in these, which saves an upload.
_TAKE_CPU_SCALARS = {"add", "sub", "rsub", "mul", "div", "truediv", "getitem"}
# Beside the pointwise ops, these round a 0-dim operand to the dtype of the others.
_ROUND_SCALARS = {
    *("where", "fill", "masked_fill", "index_fill", "clip", "multiply", "divide", "subtract"),
    *("truediv", "floordiv", "mod", "rsub", "setitem"),
}
# The CPU refuses these if their first two operands differ in precision. Listing them saves a
# download to find that out.
_NEED_ONE_DTYPE = {
    *("linear", "bilinear", "matmul", "mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("layer_norm", "group_norm", "batch_norm", "scaled_dot_product_attention"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell"),
}
# These promote to float64 going forward, and their backward then refuses the mix.
_NEED_WIDENING = {"mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "addr"}
_KEEP_FIRST_DTYPE = {"huber_loss", "soft_margin_loss"}
# These read a few rows of their first operand, which may be a large table. They run where it is.
_SELECT = {"getitem", "index_select", "gather", "take", "take_along_dim"}

# The memory of the sparse and nested tensors made in inference mode, whose views name no base.
_inference_memory: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def run(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Make a call that has hosted operands, and perhaps others on the device or the CPU."""
    found = list(operands.tensors((args, kwargs)))
    on_device = [t for t in found if t.is_mps]
    name = signatures.plain_name(subclasses.torch_name(function))
    if not name:
        return _run_own_function(function, args, kwargs)
    if _result_stays_on_cpu(name, found, on_device, kwargs):
        return run_on_cpu(function, args, kwargs, hosts_result=False)
    if not on_device:
        return run_on_cpu(function, args, kwargs)
    if any(t.layout is not torch.strided or t.is_nested for t in found if not t.is_mps):
        return run_on_cpu(
            function, args, kwargs, widen=any(t.dtype in DOUBLES and t.dim() for t in found)
        )
    written = operands.targets(function, args, kwargs)
    if _belongs_on_device(name, found, on_device, written):
        return _run_on_device(function, args, kwargs, name)
    if not (any(map(is_inexact, on_device)) and any(t.dtype in DOUBLES for t in found)):
        return run_on_cpu(function, args, kwargs)
    return _run_with_mixed_precision(function, args, kwargs, name, written)


def run_on_cpu(
    function: Function, args: Args, kwargs: Kwargs, hosts_result: bool = True, widen: bool = False
) -> Any:
    """Run on CPU copies of the device operands, and host or upload each result."""
    written = operands.targets(function, args, kwargs)
    written += operands.side_outputs(function, args, kwargs)
    originals: dict[int, Tensor] = {}

    def send(t: Tensor) -> Tensor:
        copy = transfers.on_cpu(t)
        if widen and t.is_mps:
            copy = plain_to(copy, double_of(t.dtype))
        originals[id(copy)] = t
        return copy

    def receive(t: Tensor) -> Tensor:
        if id(t) in originals:
            return originals[id(t)]
        return host_or_upload(t) if hosts_result else t

    result = mapping.call_on_copies(
        proxies.original(function), args, kwargs, send, receive=receive, adapt=operands.for_cpu
    )
    if written or next(operands.tensors(result), None) is not None:
        float64_work.count_op(operands.nbytes(written or result))
    for target in written:
        if target.is_mps:
            transfers.count_upload(target)
    return result


def _run_own_function(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Run a function of the program's own on the CPU, once. Only its effects show what it writes."""
    sent: dict[int, tuple[Tensor, Tensor, int]] = {}

    def send(t: Tensor) -> Tensor:
        is_recording = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_recording):  # to count writes
            copy = transfers.on_cpu(t)
        sent[id(copy)] = t, copy, internals.version_of(copy)
        return copy

    def receive(t: Tensor) -> Tensor:
        return sent[id(t)][0] if id(t) in sent else host_or_upload(t)

    unnamed = functools.partial(function)
    result = mapping.call_on_copies(unnamed, args, kwargs, send, adapt=operands.for_cpu)
    result = operands.map_results(receive, result)
    for original, copy, version in sent.values():
        if copy is not original and internals.version_of(copy) != version:
            operands.write(original if copy.grad_fn else original.detach(), copy)
    float64_work.count_op(operands.nbytes(result))
    return result


def host_or_upload(t: Tensor) -> Tensor:
    """Upload a new CPU result that is float32 or half, and host any other.

    Masks and indices stay hosted, so that they cost no wait.
    """
    if not t.is_cpu or isinstance(t, Hosted):
        return t
    if not layouts.mps_can_hold(t):
        if t.is_inference() and (memory := operands.memory_of(t)) is not None:
            _inference_memory.add(memory)
        return host(t)
    is_narrow = is_inexact(t) and t.dtype not in DOUBLES and t.element_size() > 1
    if is_narrow and not _is_view_of_hosted(t):
        is_leaf = t.requires_grad and t.is_leaf
        return transfers.upload(t.detach()).requires_grad_() if is_leaf else transfers.upload(t)
    return host(t)


def _is_view_of_hosted(t: Tensor) -> bool:
    """Whether `t` must stay with a hosted tensor's memory, as a sparse tensor's values must."""
    if _inference_memory and t.is_inference():
        return operands.memory_of(t) in _inference_memory
    return isinstance(internals.base_of(t), Hosted)


def _result_stays_on_cpu(
    name: str, found: list[Tensor], on_device: list[Tensor], kwargs: Kwargs
) -> bool:
    """Whether the call asks for another device, or takes hosted tensors only as sizes or values."""
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"]).type != "mps"
    if signatures.ignores_operands_device(name):
        return True
    first = found[0] if found else None
    if on_device or first is None or isinstance(first, Hosted) or not first.dim():
        return False
    return not any(isinstance(t, Hosted) and t.dim() for t in found)


def _belongs_on_device(
    name: str, found: list[Tensor], on_device: list[Tensor], written: list[Tensor]
) -> bool:
    if any(not t.is_mps for t in written):
        return False
    if name in _SELECT:
        return found[0].is_mps
    doubles = [t for t in found if t.dtype in DOUBLES]
    if not doubles:
        return bool(written) or any(is_inexact(t) or t.dim() for t in on_device)
    return (
        not any(t.dim() for t in doubles)
        and any(t.dim() and is_inexact(t) for t in on_device)
        and (name in _ROUND_SCALARS or signatures.is_pointwise(name))
    )


def _run_on_device(function: Function, args: Args, kwargs: Kwargs, name: str) -> Any:
    """Run on the device. A 0-dim float64 is rounded, as the CPU would round it."""

    def send(t: Tensor) -> Tensor:
        if t.is_mps or not (isinstance(t, Hosted) or (t.dtype in DOUBLES and not t.dim())):
            return t
        small = plain_to(t, narrowing.stand_in(t.dtype)) if t.dtype in DOUBLES else t
        if t.dim() or name not in _TAKE_CPU_SCALARS:
            return transfers.upload(small)
        return small if small is t else lineage.marked(small, is_hosted=False)

    return mapping.call_on_copies(function, args, kwargs, send)


def _run_with_mixed_precision(
    function: Function, args: Args, kwargs: Kwargs, name: str, written: list[Tensor]
) -> Any:
    """Run float64 beside float32 as the CPU does or, where it refuses, in one precision."""
    has_double_target = any(t.dtype in DOUBLES for t in written)
    if has_double_target:
        in_one_precision = functools.partial(run_on_cpu, function, args, kwargs, widen=True)
    else:
        in_one_precision = functools.partial(_run_narrowed, function, args, kwargs, name)
    inexact = [t for t in operands.tensors((args, kwargs)) if is_inexact(t)]
    if name in _NEED_WIDENING:
        result = run_on_cpu(function, args, kwargs, widen=True)
        keeps_dtype = name in _KEEP_FIRST_DTYPE and not written
        return host_or_upload(plain_to(result, inexact[0].dtype)) if keeps_dtype else result
    if name in _NEED_ONE_DTYPE and inexact[0].dtype is not inexact[1].dtype:
        return in_one_precision()
    try:
        return run_on_cpu(function, args, kwargs)
    except (RuntimeError, ValueError) as error:
        is_plain = type(error) in (RuntimeError, ValueError)
        if not (is_plain and _works_in_float64(function, args, kwargs)):
            raise
    return in_one_precision()


def _works_in_float64(function: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether the mix of precisions was all that the CPU refused. This trial has no effects."""

    def widened(t: Tensor) -> Tensor:
        return plain_to(transfers.on_cpu(t.detach()), double_of(t.dtype), copy=True)

    def own_generator(value: Any) -> Any:
        return torch.Generator() if isinstance(value, torch.Generator) else operands.for_cpu(value)

    with torch.random.fork_rng(devices=[]), events.muted():
        try:
            mapping.call_on_copies(
                proxies.original(function),
                args,
                kwargs,
                widened,
                adapt=own_generator,
                write_back=lambda copy: None,
            )
        except (RuntimeError, ValueError):
            return False
    return True


def _run_narrowed(function: Function, args: Args, kwargs: Kwargs, name: str) -> Any:
    narrowed: list[Tensor] = []

    def send(t: Tensor) -> Tensor:
        if not isinstance(t, Hosted):
            return t
        if t.dtype not in DOUBLES:
            return transfers.upload(t)
        narrowed.append(t)
        return transfers.upload(checked_cast(t, narrowing.stand_in(t.dtype)))

    result = mapping.call_on_copies(function, args, kwargs, send)
    what = f"float64 became float32 in {name}, which refuses float64 beside float32"
    float64_work.record_narrowed(what, operands.nbytes(narrowed))
    return result
