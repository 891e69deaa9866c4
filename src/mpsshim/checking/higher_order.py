"""Run `torch.cond` and the other higher-order ops under the mode, and watch their branches.

torch refuses such an op under a mode that has no rule for it, and runs the branches with no mode.
"""

import contextlib
import functools
from typing import Any

import torch

from mpsshim.checking.mode import Watcher
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import dispatch_modes, internals

_CONTROL_FLOW = ("cond", "while_loop")  # their kernels only call the functions that they are given


def install(watcher: Watcher, edits: Edits) -> None:
    edits.wrap(*dispatch_modes.HIGHER_ORDER_DISPATCH, functools.partial(_dispatch, watcher))
    if not dispatch_modes.CAN_COMPILE_UNDER_A_MODE:
        edits.wrap(torch, "cond", functools.partial(_cond_in_python, watcher))


def _cond_in_python(watcher: Watcher, cond: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Choose the branch here: under a mode, the `cond` of older releases loses gradients."""

    def choose(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
        return (true_fn if pred else false_fn)(*operands)

    if torch.compiler.is_compiling() or not (watcher.is_active and internals.count_modes() == 1):
        return cond(*args, **kwargs)
    return choose(*args, **kwargs)


def _dispatch(
    watcher: Watcher, dispatch: Any, op: Any, key: Any, /, *args: Any, **kwargs: Any
) -> Any:
    is_control_flow = op.name() in _CONTROL_FLOW
    if key != internals.Key.Python or internals.current_mode() is not watcher:
        # To build its graphs, autograd first runs both branches on made-up values.
        with watcher.paused() if is_control_flow else contextlib.nullcontext():
            return dispatch(op, key, *args, **kwargs)
    internals.pop_mode(None)
    try:
        if is_control_flow and not internals.count_modes():  # nothing is tracing
            args = tuple(functools.partial(watcher.run, a) if callable(a) else a for a in args)
        return op(*args, **kwargs)
    finally:
        internals.push_mode(watcher)
