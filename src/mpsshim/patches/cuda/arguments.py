"""Accept the arguments that torch takes only for CUDA tensors, which code passes if `is_cuda`."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from mpsshim.patches.cuda import unpivoted
from mpsshim.patches.cuda.devices import PATCH
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, operands, private_calls, quirks
from mpsshim.pytorch.operands import MPS, Args, Kwargs
from mpsshim.recording import events

_SVD_DRIVERS = ("gesvd", "gesvdj", "gesvda")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")


def install(edits: Edits) -> None:
    for name in ("svd", "svdvals"):
        edits.wrap(torch.linalg, name, _svd)
    for name, factorize in unpivoted.FUNCTIONS.items():
        edits.wrap(torch.linalg, name, functools.partial(_lu, factorize))
    for owner in (torch, Tensor):
        edits.wrap_if_present(owner, "lu", _deprecated_lu)
        edits.wrap(owner, "histc", _histogram)
        for name in _PRODUCTS:
            if internals.has("Python kernels") and internals.is_op(f"aten::{name}.dtype"):
                edits.wrap(owner, name, _product)
    for name in private_calls.SOFTMAXES:
        edits.wrap_if_present(torch, name, _softmax)
    for name in ("clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_"):
        edits.wrap_if_present(torch.nn.utils, name, _clip)


def _is_for_cuda(args: Args, kwargs: Kwargs) -> bool:
    """Whether the first operand is where `cuda` leads. In a reference of `compare` that is the CPU."""
    first = next(operands.tensors((args, kwargs)), None)
    return first is not None and first.device.type == torch.empty(0, device=MPS).device.type


def _record(function: Function, argument: str) -> None:
    what = f"{function.__name__} was given {argument}, which only CUDA takes"
    events.record(PATCH, "workaround", what)


def _svd(decompose: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The drivers are ways to one result."""
    if kwargs.get("driver") in _SVD_DRIVERS and _is_for_cuda(args, kwargs):
        del kwargs["driver"]
        _record(decompose, "a driver")
    return decompose(*args, **kwargs)


def _lu(without_pivots: Function, factorize: Function, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("pivot", True) or not _is_for_cuda(args, kwargs):
        return factorize(*args, **kwargs)
    del kwargs["pivot"]
    _record(factorize, "pivot=False")
    out = kwargs.pop("out", None)
    results = without_pivots(*args, **kwargs)
    return results if out is None else tuple(map(operands.write, out, results))


def _deprecated_lu(
    factorize: Function, /, A: Tensor, pivot: bool = True, get_infos: bool = False, **out: Any
) -> Any:
    if pivot or not _is_for_cuda((A,), {}):
        return factorize(A, pivot, get_infos, **out)
    return (torch.linalg.lu_factor_ex if get_infos else torch.linalg.lu_factor)(
        A, pivot=False, **out
    )


def _product(multiply: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Multiply halves into float32. Widening them first is exact."""
    given = args[-1] if args and isinstance(args[-1], torch.dtype) else kwargs.get("out_dtype")
    if given is None or not _is_for_cuda(args, kwargs):
        return multiply(*args, **kwargs)
    _record(multiply, "out_dtype")
    out = kwargs.pop("out", None)
    kwargs.pop("out_dtype", None)
    args, kwargs = operands.map_tensors(lambda t: t.to(given), (args, kwargs))
    with quirks.without_autocast():
        result = multiply(*(value for value in args if value is not given), **kwargs)
    return result if out is None else operands.write(out, result)


def _softmax(softmax: Function, /, input: Tensor, dim: int, half_to_float: bool, **out: Any) -> Any:
    if not (half_to_float and _is_for_cuda((input,), {})):
        return softmax(input, dim, half_to_float, **out)
    _record(softmax, "half_to_float")
    return softmax(input.float(), dim, False, **out)


def _histogram(count: Function, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Count integers on the CPU, in float64, which holds both them and their counts."""
    if operands.is_inexact(input) or not _is_for_cuda((input,), {}):
        return count(input, *args, **kwargs)
    _record(count, "integers")
    out = kwargs.pop("out", None)
    counts = count(input.cpu().double(), *args, **kwargs).to(input.dtype).to(input.device)
    return counts if out is None else operands.write(out, counts)


def _clip(clip: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Let torch choose `foreach`, which it refuses for MPS."""
    call = inspect.signature(clip).bind(*args, **kwargs)
    if call.arguments.get("foreach"):
        call.arguments["foreach"] = None
    return clip(*call.args, **call.kwargs)
