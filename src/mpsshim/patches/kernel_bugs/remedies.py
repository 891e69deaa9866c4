"""What the rows of `kernel_bugs` share: ways to make a call again, and to lay out its results."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpsshim.ops.workarounds import Call
from mpsshim.pytorch import internals, kernels, operands
from mpsshim.pytorch.internals import OpOverload
from mpsshim.recording import events

GITHUB = "https://github.com/pytorch/pytorch"
HALVES = (torch.float16, torch.bfloat16)
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def record(name: str, fault: str) -> None:
    events.record("kernel_bugs", "workaround", f"{name} worked around ({fault})")


def needs_gradient(t: Tensor) -> bool:
    """Whether backward may compute one. Under `torch.func` a tensor need not say so."""
    return torch.is_grad_enabled() and (t.requires_grad or internals.is_transforming())


def again(call: Call, **changes: Any) -> Any:
    """Go on with the call, with some arguments replaced. They are named as in the op's schema."""
    names = kernels.positional_names(call.op)
    args = [changes.pop(name, value) for name, value in zip(names, call.args, strict=False)]
    return call.native(*args, **{**call.kwargs, **changes})


def on_contiguous(names: tuple[str, ...], call: Call) -> Any:
    """Go on with the call, with those of these arguments that it has made contiguous."""
    return again(call, **{n: t.contiguous() for n in names if (t := call.named[n]) is not None})


def functionally(call: Call, **changes: Any) -> Any:
    """Call the op's functional form with some arguments replaced, for `call.deliver`."""
    op, named = _functional_form(call.op), {**call.named, **changes}
    return op(**{name: named[name] for name in kernels.input_names(op)})


def with_first(results: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Change an op's only result, or the first of several unless that was not asked for."""
    if isinstance(results, Tensor):
        return change(results)
    return (None if results[0] is None else change(results[0]), *results[1:])


def formatted_like(*models: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that makes a result channels-last if a model is, as the CPU's kernels do."""
    for t in models:
        if t.dim() in CHANNELS_LAST and not t.is_contiguous():
            strides = [t.stride(0), *t.stride()[2:], t.stride(1)]
            if strides[-1] and strides == sorted(strides, reverse=True):
                return functools.partial(Tensor.contiguous, memory_format=CHANNELS_LAST[t.dim()])
    return lambda result: result


def in_float32(named: dict[str, Any]) -> dict[str, Tensor]:
    """The half-precision arguments, widened."""
    return {k: t.float() for k, t in named.items() if isinstance(t, Tensor) and t.dtype in HALVES}


@functools.cache
def _functional_form(op: OpOverload) -> OpOverload:
    names = kernels.input_names(op)
    overloads = map(kernels.resolve, kernels.overloads(operands.name_of(op).removesuffix("_")))
    if op in (candidates := list(overloads)) and not kernels.has_outputs(op):
        return op
    return next(
        other
        for other in candidates
        if kernels.input_names(other) == names and not kernels.has_outputs(other)
    )
