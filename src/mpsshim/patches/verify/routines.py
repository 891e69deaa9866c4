"""Step aside for work that has become routine, so that a long run regains its pace.

Even an unchecked op costs a trip through Python. A module's forward, a backward pass and an
optimizer's step each repeat the same ops; once one has shown nothing new for a while, it runs
without the mode. Whatever happens between them is still seen.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from ...edits import Edits
from .mode import Verifier
from .sampling import is_spot_check

_QUIET_CALLS = 8
_MOST_ROUTINES = 100_000


@dataclasses.dataclass
class _History:
    calls: int = 0
    quiet: int = 0  # calls in a row in which no op was checked


def install(edits: Edits, verifier: Verifier) -> None:
    made = [0]

    def by_graph_size(*args: Any) -> object:
        before, made[0] = made[0], torch._C._autograd._get_sequence_nr()
        return made[0] - before

    edits.wrap(torch.nn.Module, "_call_impl", functools.partial(_run, verifier, _by_inputs))
    edits.wrap(
        torch.autograd, "_engine_run_backward", functools.partial(_run, verifier, by_graph_size)
    )
    # torch wraps each optimizer class's `step` here, so ours goes on afterwards.
    edits.wrap(
        torch.optim.Optimizer,
        "_patch_step_function",
        functools.partial(_hook_step, edits, verifier, set()),
    )


def _hook_step(
    edits: Edits, verifier: Verifier, done: set[type], patch: Any, optimizer: Any, /
) -> None:
    patch(optimizer)
    if type(optimizer) not in done:
        done.add(type(optimizer))
        edits.wrap(type(optimizer), "step", functools.partial(_step, verifier))


def _by_inputs(owner: Any, *args: Any) -> object:
    shapes = [(a.dtype, a.shape, a.is_mps) for a in args if type(a) is Tensor and not a.is_nested]
    return (
        id(owner),
        type(owner),
        getattr(owner, "training", None),
        torch.is_grad_enabled(),
        *shapes,
    )


def _step(verifier: Verifier, step: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args[1:] or kwargs:  # a closure may do anything
        return step(*args, **kwargs)
    return _run(verifier, _by_inputs, step, *args)


def _run(verifier: Verifier, identify: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch._C._len_torch_dispatch_stack() != 1 or _get_current_dispatch_mode() is not verifier:
        return function(*args, **kwargs)
    sampler = verifier.sampler
    if len(sampler.routines) > _MOST_ROUTINES:  # modules that are made afresh at every step
        sampler.routines.clear()
    history = sampler.routines.setdefault(identify(*args, *kwargs.values()), _History())
    history.calls += 1
    if history.quiet < _QUIET_CALLS or sampler.checks_all:
        before = sampler.checks
        result = function(*args, **kwargs)
        history.quiet = history.quiet + 1 if sampler.checks == before else 0
        return result
    if is_spot_check(history.calls):
        sampler.checks_all = True
        try:
            return function(*args, **kwargs)
        finally:
            sampler.checks_all = False
    torch._C._pop_torch_dispatch_stack(None)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._push_on_torch_dispatch_stack(verifier)
