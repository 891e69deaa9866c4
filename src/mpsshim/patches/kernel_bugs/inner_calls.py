"""Give the remedies that are Python wrappers to calls that torch makes in C++, which skip those.

They stand on a dispatch key that is on only inside `covered()`, so other code pays nothing.
"""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from mpsshim.ops.workarounds import Call, Guard, Workaround
from mpsshim.patching import facts, pause
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals, kernels, quirks

_KEY = "TESTING_ONLY_GenericWrapper"  # free, and above autocast and autograd, as a wrapper is
_taken: dict[str, Any] = {}  # the key, while its kernels are registered


def install(edits: Edits, rows: list[Workaround]) -> None:
    internals.require("Python kernels", "backward passes")
    edits.when(facts.INNER_CALLS_NEED_REMEDIES, functools.partial(_register, rows))


def covered() -> AbstractContextManager[object]:
    facts.INNER_CALLS_NEED_REMEDIES.establish()
    return internals.include_key(_taken[_KEY]) if _taken else nullcontext()


def cover(call: Call) -> Any:
    """The remedy for a function that only calls the faulty ones."""
    if call.kwargs.get("out") is None:
        with covered():
            return call.native(*call.args, **call.kwargs)
    # torch would call the `out=` overloads, which have no remedy. Autocast passes over them too.
    with covered(), quirks.without_autocast():
        return call.deliver(call.native(*call.args, **{**call.kwargs, "out": None}))


def _register(rows: list[Workaround], edits: Edits) -> None:
    guards: dict[str, Guard] = {}  # several functions may stand for one op
    for row in rows:
        for path in row.functions.split() if row.precheck and row.remedy is not cover else ():
            guard = Guard(path)
            guard = guards.setdefault(guard.op, guard)
            guard.use({**guard.rows, row: edits.name.partition(".")[0]})
    key = kernels.take_free_key(edits, _KEY)
    for packet, guard in guards.items():
        name = kernels.main_overload(packet)
        handle = functools.partial(_handle, guard, kernels.resolve(name), key)
        kernels.register(edits, name, key, handle, with_keys=True)
    edits.put(_taken, _KEY, key)


def _handle(guard: Guard, op: Any, key: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The key stays on for the op's own inner calls."""
    native = functools.partial(op.redispatch, keys.remove(key))
    with internals.without_torch_function():
        return native(*args, **kwargs) if pause.is_on else guard.call(native, *args, **kwargs)
