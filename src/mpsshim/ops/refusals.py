"""Repair a call that MPS refuses: retry it on contiguous copies, and then on the CPU.

The error's text plays no part. If the CPU fails too, the mistake is the caller's, and the CPU's
error is raised.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mpsshim.base.exceptions import StrictError
from mpsshim.ops import contiguous, cpu_fallback, cpu_forms
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import errors, internals, kernels, mapping, operands
from mpsshim.pytorch.operands import Args, Kwargs
from mpsshim.recording import events

Saved = Sequence[tuple[Tensor, Tensor]]  # tensors, each with the values that it had before a call

ERRORS = (RuntimeError, TypeError)
_WHY = "MPS refused it"


def intercept(edits: Edits, name: str) -> None:
    """Repair the refusals of an overload, in backward too and for every dtype."""
    may_write = internals.schema_of(kernels.resolve(name)).is_mutable
    kernels.intercept(edits, name, functools.partial(attempt, repair, edits.name, may_write))


def is_on_mps(args: Args, kwargs: Kwargs) -> bool:
    """Whether the operands are dense and on MPS, but for CPU scalars, which any device accepts."""
    found = list(operands.tensors((args, kwargs)))
    return any(t.is_mps for t in found) and all(
        (t.is_mps or (t.is_cpu and t.dim() == 0)) and t.layout is torch.strided and not t.is_nested
        for t in found
    )


def call(
    patch: str, function: Function, native: kernels.Native, /, *args: Any, **kwargs: Any
) -> Any:
    """Make a call through `native`, and repair it if it is refused."""
    return attempt(repair, patch, True, function, native, *args, **kwargs)


def attempt(
    mend: Function,
    patch: str,
    may_write: bool,
    function: Function,
    native: kernels.Native,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Make a call. If it is refused, undo what it wrote and call `mend`, as `repair` is called."""
    if native is None:
        return cpu_fallback.on_cpu(function, args, kwargs, patch, "no MPS kernel")
    saved = _save_overwritten_inputs(function, args, kwargs) if may_write else ()
    try:
        return native(*args, **kwargs)
    except ERRORS as error:
        if not _is_repairable(error, args, kwargs):
            raise
    _restore(saved)
    return mend(patch, function, native, args, kwargs, saved)


def repair(
    patch: str, function: Function, native: Function, args: Args, kwargs: Kwargs, saved: Saved = ()
) -> Any:
    """Make a refused call again, on contiguous copies and failing that on the CPU."""
    if not contiguous.are_plain(args, kwargs):
        try:
            result = mapping.call_on_copies(function, args, kwargs, contiguous.fresh, via=native)
        except ERRORS as error:
            if not _is_repairable(error, args, kwargs):
                raise
            _restore(saved)
        else:
            what = f"{operands.name_of(function)} ran on contiguous copies ({_WHY})"
            events.record(patch, "workaround", what, nbytes=operands.nbytes(result))
            return result
    return cpu_fallback.on_cpu(cpu_forms.of(function), args, kwargs, patch, _WHY)


def _is_repairable(error: Exception, args: Args, kwargs: Kwargs) -> bool:
    is_final = isinstance(error, StrictError) or errors.is_device_failure(error)
    return not is_final and is_on_mps(args, kwargs)


def is_repairable_function(error: Exception, args: Args, kwargs: Kwargs) -> bool:
    """Whether to repair a wrapped function's call. None is known to refuse floating point."""
    return not is_floating_point(args, kwargs) and _is_repairable(error, args, kwargs)


def is_floating_point(args: Args, kwargs: Kwargs) -> bool:
    """Whether the call computes in a floating-point dtype, going by its first operand."""
    first = next(operands.tensors((args, kwargs)), None)
    with internals.without_torch_function():
        return first is None or (first.is_floating_point() and kwargs.get("dtype") is None)


def _save_overwritten_inputs(function: Function, args: Args, kwargs: Kwargs) -> Saved:
    """Copy the inputs that a failed attempt may write over."""
    if not (targets := operands.targets(function, args, kwargs)):
        return ()
    inputs = list(operands.tensors((args, kwargs)))
    for out in operands.outputs(function, args, kwargs):  # once each: it may be an input too
        del inputs[next(index for index, t in enumerate(inputs) if t is out)]
    at_risk = (t for t in targets if any(operands.share_memory(t, i) for i in inputs))
    return [(t.data, t.data.clone()) for t in at_risk if t.is_mps]


def _restore(saved: Saved) -> None:
    for target, values in saved:
        target.copy_(values)
