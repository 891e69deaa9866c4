"""Start backward passes from hosted tensors, and show hosted gradients to custom functions.

A custom function's backward runs later, in another thread, so it takes its float64 region along.
"""

import contextlib
import contextvars
import functools
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, FunctionCtx

from mpsshim.dtypes import modes
from mpsshim.dtypes.hosted.gradients import Slot, each, for_engine, for_python, slot_of, slots_of
from mpsshim.dtypes.hosted.tensor import Hosted, host, is_hosted
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import functorch, internals, operands, subclasses
from mpsshim.pytorch.subclasses import subclasses_are_on, without_subclasses
from mpsshim.recording import float64_work

_SAVED_TENSORS: Any = BackwardCFunction.saved_tensors
_subclasses_were_on = contextvars.ContextVar("subclasses_were_on", default=False)
_inputs_of_function: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("inputs")


class _Call(NamedTuple):
    """What the backward of one custom function must know of its forward."""

    inputs: list[Slot | None]
    outputs: list[Slot | None]
    region: modes.Region


def install(edits: Edits) -> None:
    internals.require("backward passes")
    edits.dormant_until(facts.MPS_IS_USED).wrap(*internals.BACKWARD_ENGINE, _run_engine)
    edits.set(subclasses.FUNCTION_BASE, "apply", classmethod(_apply))
    if isinstance(vars(torch.autograd.Function)["apply"], types.ClassMethodDescriptorType):
        edits.set(torch.autograd.Function, "apply", classmethod(_apply_unless_transforming))
    edits.wrap(BackwardCFunction, "apply", _run_backward_of_function)
    edits.wrap(BackwardCFunction, "apply_jvp", _run_jvp_of_function)
    edits.wrap(FunctionCtx, "save_for_backward", _save_for_backward)
    edits.set(BackwardCFunction, "saved_tensors", property(_saved_tensors))
    edits.when_imported("torch.utils.checkpoint", functools.partial(_cover_checkpoints, edits))


# Starting a pass


def backward(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    token = _subclasses_were_on.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _subclasses_were_on.reset(token)


def grad(function: Function, /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    results = backward(function, outputs, inputs, *args, **kwargs)
    if isinstance(results, dict):
        return {key: for_python(value, slot_of(inputs[key])) for key, value in results.items()}
    return tuple(map(for_python, results, slots_of(inputs)))


def _run_engine(run: Function, outputs: Any, seeds: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a pass from seeds that lie beside their outputs. Its hooks see what the program sees."""
    slots = slots_of(outputs)
    if any(slot and slot.is_on_device for slot in slots):
        float64_work.estimate_gpu_work()
    with subclasses.with_subclasses() if _subclasses_were_on.get() else contextlib.nullcontext():
        return run(outputs, each(for_engine, seeds, slots), *args, **kwargs)


# Custom functions and checkpointing


def _apply_unless_transforming(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the C++ `Function.apply` of newer releases, which passes its base class by."""
    if internals.is_transforming():  # the transform applies a function of its own
        return super(subclasses.FUNCTION_BASE, cls).apply(*args, **kwargs)
    if internals.has(functorch.PART):
        args = getattr(*functorch.UNWRAP_DEAD)(args)
    return _apply(cls, *args, **kwargs)


def _apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = _inputs_of_function.set(args)
    try:
        result = super(subclasses.FUNCTION_BASE, cls).apply(*args, **kwargs)
    finally:
        _inputs_of_function.reset(token)
    if not subclasses_are_on():
        return result
    outputs = result if isinstance(result, tuple) else (result,)
    hosted_inputs = [arg for arg in args if isinstance(arg, Hosted)]
    with without_subclasses():
        for t in outputs:  # an input that is returned as it is comes back as a new, plain view
            is_plain = type(t) is Tensor and t.is_cpu
            if is_plain and any(operands.share_memory(t, h) for h in hosted_inputs):
                host(t)
        nodes = (t.grad_fn for t in outputs if isinstance(t, Tensor))
        node: Any = next((n for n in nodes if isinstance(n, BackwardCFunction)), None)
    if node is not None:
        node.mpsshim_call = _Call(slots_of(args), slots_of(outputs), modes.current_region())
    return result


def _run_backward_of_function(apply: Function, node: Any, /, *gradients: Any) -> Any:
    call: _Call | None = getattr(node, "mpsshim_call", None)
    if call is None:
        return apply(node, *gradients)
    with modes.resumed(call.region):
        results = apply(node, *each(for_python, gradients, call.outputs))
    return each(for_engine, results, call.inputs)


def _run_jvp_of_function(apply: Function, node: Any, /, *tangents: Any) -> Any:
    """Show `jvp` hosted tangents. Its saved tensors are not backward's, and keep their class."""
    for_backward, node.mpsshim_saved = getattr(node, "mpsshim_saved", None), None
    try:
        return apply(node, *each(for_python, tangents, slots_of(_inputs_of_function.get(()))))
    finally:
        node.mpsshim_saved = for_backward


def _save_for_backward(save: Function, context: Any, /, *tensors: Any) -> Any:
    if any(map(is_hosted, tensors)):
        context.mpsshim_saved = slots_of(tensors)
    return save(context, *tensors)


def _saved_tensors(node: Any) -> Any:
    """Host the saved tensors that were hosted: C++ rebuilds a saved output without its class."""
    saved = _SAVED_TENSORS.__get__(node)
    slots = getattr(node, "mpsshim_saved", None)
    return saved if slots is None else each(for_python, saved, slots)


def _cover_checkpoints(edits: Edits, module: Any) -> None:
    if hasattr(module, subclasses.CHECKPOINT_PACKED):
        edits.wrap(module, subclasses.CHECKPOINT_PACKED, _checkpoint_packed)
    else:
        edits.wrap(module, subclasses.CHECKPOINT_FORWARD, _checkpoint)
    checks = getattr(module, subclasses.CHECKPOINT_CHECKS, {})
    if describe := checks.get("default"):
        edits.on_undo(lambda: checks.update(default=describe))
        checks["default"] = functools.partial(_describe_saved, describe)


def _describe_saved(describe: Function, t: Tensor) -> Any:
    """Describe a saved tensor alike inside an op and outside, since checkpointing compares the two."""
    with without_subclasses():
        return describe(t)


def _checkpoint(start: Function, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return start(_repeatable(function, args), *args, **kwargs)


def _checkpoint_packed(
    start: Function, function: Function, inputs: Sequence[Any], /, *args: Any, **kwargs: Any
) -> Any:
    return start(_repeatable(function, inputs), inputs, *args, **kwargs)


def _repeatable(function: Function, args: Sequence[Any]) -> Function:
    """Make a function get the same dtypes and classes when backward runs it again."""
    slots = slots_of(args)
    in_region = modes.bound(function)

    def with_classes(*inputs: Any, **named: Any) -> Any:
        own = slots[len(slots) - len(inputs) :]  # options may come before the inputs
        return in_region(*map(for_python, inputs, own), **named)

    return with_classes
