"""Skip the dispatch mode for calls that have shown no new op pattern.

Even an unchecked op costs a call into Python. A module's forward, a backward pass and an
optimizer's step each repeat the same ops; once one has shown nothing new for a while, it runs
without the mode. Whatever happens between them is still seen.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mpsshim.patches.verify.mode import Verifier
from mpsshim.patches.verify.sampling import is_spot_check
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import backward_engine, internals

_QUIET_CALLS = 8
_MOST_ROUTINES = 100_000


@dataclasses.dataclass
class _History:
    calls: int = 0
    quiet: int = 0  # calls in a row in which no op was checked


def install(verifier: Verifier, edits: Edits) -> None:
    nodes_so_far = 0

    def backward_pass(outputs: object) -> contextlib.AbstractContextManager[None]:
        """Passes are told apart by the number of nodes made since the last one."""
        nonlocal nodes_so_far
        before, nodes_so_far = nodes_so_far, internals.graph_nodes_made()
        return _routine(verifier, nodes_so_far - before)

    edits.wrap(*internals.MODULE_CALL, functools.partial(_run, verifier))
    backward_engine.run_inside(edits, backward_pass)
    # torch wraps each optimizer class's `step` here, so ours goes on afterwards.
    edits.wrap(*internals.OPTIMIZER_SETUP, functools.partial(_hook_step, edits, verifier, set()))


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
    return _run(verifier, step, *args)


def _run(verifier: Verifier, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_alone(verifier):
        return function(*args, **kwargs)
    with _routine(verifier, _by_inputs(*args, *kwargs.values())):
        return function(*args, **kwargs)


def _is_alone(verifier: Verifier) -> bool:
    return bool(internals.count_modes() == 1 and internals.current_mode() is verifier)


@contextlib.contextmanager
def _routine(verifier: Verifier, key: object) -> Iterator[None]:
    """Run a block with the mode while it is new or due for a spot check, and otherwise without."""
    if not _is_alone(verifier):
        yield
        return
    sampler = verifier.sampler
    if len(sampler.routines) > _MOST_ROUTINES:  # modules that are made afresh at every step
        sampler.routines.clear()
    history = sampler.routines.setdefault(key, _History())
    history.calls += 1
    if history.quiet < _QUIET_CALLS or sampler.checks_all:
        before = sampler.checks
        yield
        history.quiet = history.quiet + 1 if sampler.checks == before else 0
    elif is_spot_check(history.calls):
        sampler.checks_all = True
        try:
            yield
        finally:
            sampler.checks_all = False
    else:
        internals.pop_mode(None)
        try:
            yield
        finally:
            internals.push_mode(verifier)
