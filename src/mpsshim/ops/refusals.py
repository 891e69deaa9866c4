"""Repair a call that MPS refuses: retry it on contiguous copies, and then on the CPU.

The error's text plays no part. If the CPU fails too, the mistake is the caller's, and the CPU's
error is raised.
"""

import functools
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from mpsshim.base.exceptions import StrictError
from mpsshim.ops import contiguous, cpu_fallback, workarounds
from mpsshim.ops.workarounds import Workaround
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import errors, internals, kernels, operands, quirks
from mpsshim.pytorch.internals import Key, OpOverload
from mpsshim.pytorch.operands import Args, Kwargs
from mpsshim.recording import events

_REFUSALS = (RuntimeError, TypeError)
_WHY = "MPS refused it"
# Their kernels wait for the GPU, to check a status or the pivots.
_WAITING = {"aten::cholesky", "aten::cholesky_inverse", "aten::linalg_lu", "aten::lu_unpack"}


def install(edits: Edits, rows: Iterable[Workaround]) -> None:
    """Repair the refusals of each row's ops and functions. Rows here have no `when` or `remedy`.

    `ops` get a kernel, which covers backward and every dtype. `functions` are those too hot for a
    kernel: they get a wrapper, which leaves floating-point calls alone.
    """
    internals.optional(edits, "Python kernels")
    for row in rows:
        if not (edits.forced or row.is_needed()):
            continue
        for name in workarounds.overloads_of(row.ops) if internals.has("Python kernels") else ():
            if name.partition(".")[0] in _WAITING and _can_select(name):
                _intercept_without_gil(edits, name)
            else:
                kernels.intercept(edits, name, functools.partial(_kernel, edits.name))
        for path in row.functions.split():
            owner, _, name = f"torch.{path}".rpartition(".")
            edits.wrap(pkgutil.resolve_name(owner), name, _wrapper(edits.name, name.endswith("_")))


def is_on_mps(args: Args, kwargs: Kwargs) -> bool:
    """Whether the operands are dense and on MPS, but for CPU scalars, which any device accepts."""
    found = list(operands.tensors((args, kwargs)))
    return any(t.is_mps for t in found) and all(
        (t.is_mps or (t.is_cpu and t.dim() == 0)) and t.layout is torch.strided and not t.is_nested
        for t in found
    )


def _kernel(
    patch: str, op: OpOverload, native: kernels.Native, /, *args: Any, **kwargs: Any
) -> Any:
    if native is None:
        return cpu_fallback.on_cpu(op, args, kwargs, patch, "no MPS kernel")
    return _call(patch, op, native, args, kwargs)


def _wrapper(patch: str, in_place: bool) -> Function:
    def repairing(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if (in_place or "out" in kwargs) and not _is_floating_point(args, kwargs):
            return _call(patch, function, function, args, kwargs)
        try:
            return function(*args, **kwargs)
        except _REFUSALS as error:
            if _is_floating_point(args, kwargs) or not _is_repairable(error, args, kwargs):
                raise
        return _repair(patch, function, function, args, kwargs, restore=lambda: None)

    return repairing


def _call(patch: str, function: Function, native: Function, args: Args, kwargs: Kwargs) -> Any:
    restore = _save_overwritten_inputs(function, args, kwargs)
    try:
        return native(*args, **kwargs)
    except _REFUSALS as error:
        if not _is_repairable(error, args, kwargs):
            raise
    return _repair(patch, function, native, args, kwargs, restore)


def _repair(
    patch: str,
    function: Function,
    native: Function,
    args: Args,
    kwargs: Kwargs,
    restore: Callable[[], None],
) -> Any:
    restore()
    if not all(map(contiguous.is_plain, operands.tensors((args, kwargs)))):
        try:
            result = contiguous.on_fresh_operands(function, args, kwargs, native)
        except _REFUSALS as error:
            if not _is_repairable(error, args, kwargs):
                raise
            restore()
        else:
            what = f"{operands.name_of(function)} ran on contiguous copies ({_WHY})"
            events.record(patch, "workaround", what, nbytes=operands.nbytes(result))
            return result
    return cpu_fallback.on_cpu(function, args, kwargs, patch, _WHY)


def _is_repairable(error: Exception, args: Args, kwargs: Kwargs) -> bool:
    is_final = isinstance(error, StrictError) or errors.is_device_failure(error)
    return not is_final and is_on_mps(args, kwargs)


def _is_floating_point(args: Args, kwargs: Kwargs) -> bool:
    """Whether the call computes in a floating-point dtype, going by its first operand."""
    first = next(operands.tensors((args, kwargs)), None)
    with internals.without_torch_function():
        return first is None or (first.is_floating_point() and kwargs.get("dtype") is None)


def _save_overwritten_inputs(function: Function, args: Args, kwargs: Kwargs) -> Callable[[], None]:
    """Returns what undoes a failed attempt, which may have written over its own inputs."""
    saved: list[tuple[Tensor, Tensor]] = []
    if targets := operands.targets(function, args, kwargs):
        inputs = list(operands.tensors((args, kwargs)))
        for out in operands.outputs(function, args, kwargs):  # once each: it may be an input too
            del inputs[next(index for index, t in enumerate(inputs) if t is out)]
        at_risk = (t for t in targets if any(operands.share_memory(t, i) for i in inputs))
        saved = [(t.data, t.data.clone()) for t in at_risk if t.is_mps]

    def restore() -> None:
        for target, values in saved:
            target.copy_(values)

    return restore


def _can_select(name: str) -> bool:
    """Whether `BackendSelect` is free: on older releases `kernels.intercept` itself uses it."""
    return quirks.overridden_kernels_can_be_called() and not kernels.is_missing(name)


def _intercept_without_gil(edits: Edits, name: str) -> None:
    """Intercept above the MPS kernel, so that it is reached by a redispatch, which frees the GIL.

    A kernel under one of ours keeps the GIL. If it waits for the GPU it can deadlock, because from
    torch 2.13 the end of a non-blocking copy can need the GIL on Metal's thread.
    """

    def select(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        op, below = kernels.resolve(name), keys.remove(Key.BackendSelect)
        native = functools.partial(op.redispatch, below)
        if below.highestPriorityTypeId() != Key.MPS:
            return native(*args, **kwargs)
        return _call(edits.name, op, native, args, kwargs)

    library = internals.new_library("IMPL", "aten", "")
    edits.on_undo(library.reset)
    library.impl(name, Key.BackendSelect, select, True)
