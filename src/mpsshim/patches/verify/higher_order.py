"""Run `torch.cond` and the other higher-order ops under `verify`, and watch their branches.

torch refuses such an op under a mode that has no rule for it, and runs the branches with no mode.
"""

import functools
from typing import Any

from mpsshim.patches.verify.mode import Verifier
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import dispatch_modes, internals

_CONTROL_FLOW = ("cond", "while_loop")  # their kernels only call the functions that they are given


def install(verifier: Verifier, edits: Edits) -> None:
    edits.wrap(*dispatch_modes.HIGHER_ORDER_DISPATCH, functools.partial(_dispatch, verifier))


def _dispatch(
    verifier: Verifier, dispatch: Any, op: Any, key: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if key != internals.Key.Python or internals.current_mode() is not verifier:
        return dispatch(op, key, *args, **kwargs)
    internals.pop_mode(None)
    try:
        if op.name() in _CONTROL_FLOW and not internals.count_modes():  # nothing is tracing
            args = tuple(functools.partial(verifier.run, a) if callable(a) else a for a in args)
        return op(*args, **kwargs)
    finally:
        internals.push_mode(verifier)
