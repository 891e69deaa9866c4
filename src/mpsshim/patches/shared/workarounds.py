"""One row a known fault: the op, the condition, the versions, the report and the remedy."""

import dataclasses
import functools
import pkgutil
import re
from collections.abc import Callable, Iterable
from typing import Any

from ... import environment, events, messages
from ...edits import Edits
from . import kernels, operands, trips
from .operands import Args, Kwargs


@dataclasses.dataclass
class Call:
    """One call of an op or function. `native` is what would have run."""

    function: Any
    native: Any
    args: Args
    kwargs: Kwargs

    @functools.cached_property
    def named(self) -> Kwargs:
        """An op's arguments by name."""
        return operands.bind(self.function, self.args, self.kwargs)

    def deliver(self, result: Any) -> Any:
        """Return a result as the op would, in its `out=` tensor if it has one."""
        outputs = operands.outputs(self.function, self.args, self.kwargs)
        return operands.write(outputs[0], result) if outputs else result


@dataclasses.dataclass(frozen=True)
class Workaround:
    """`ops` are taken in the dispatcher, and `functions` (paths under `torch`) in Python, which is
    cheaper but misses backward. With no `when`, a function is called and its refusal awaited.
    With no `remedy`, the call runs on the CPU. `torch="none"` applies only when the patch is `on`.
    """

    fault: str
    link: str = ""
    ops: str = ""
    functions: str = ""
    when: Callable[[Call], bool] | None = None
    remedy: Callable[[Call], Any] | None = None
    torch: str = ""
    macos_from: tuple[int, int] | None = None
    macos_below: tuple[int, int] | None = None

    def is_needed(self) -> bool:
        return (
            self.torch != "none"
            and environment.torch_is(self.torch)
            and (self.macos_from is None or environment.macos_at_least(*self.macos_from))
            and (self.macos_below is None or not environment.macos_at_least(*self.macos_below))
        )


def install(edits: Edits, rows: Iterable[Workaround]) -> None:
    for row in rows:
        if not (edits.forced or row.is_needed()):
            continue
        for name in _overloads(row.ops):
            kernels.intercept(edits, name, functools.partial(_kernel, row, edits.name), rank=1)
        for path in row.functions.split():
            owner, _, name = f"torch.{path}".rpartition(".")
            wrapper = _looking_first if row.when else _calling_first
            edits.wrap(
                pkgutil.resolve_name(owner), name, functools.partial(wrapper, row, edits.name)
            )


def _overloads(ops: str) -> list[str]:
    """Of each op, the overloads with a kernel of their own or, failing that, the generic one."""
    found = []
    for op in ops.split():
        names = kernels.overloads(f"aten::{op}")
        own = [n for n in names if kernels.has_kernel(n, kernels.Key.CPU)]
        found += own or [n for n in names if not n.endswith(".out")]
    return found


def _kernel(row: Workaround, patch: str, op: Any, native: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = Call(op, native, args, kwargs)
    if row.when is None or row.when(call):
        return _remedy(row, patch, call)
    if native is None:
        return trips.on_cpu(op, args, kwargs, patch, "no MPS kernel")
    return native(*args, **kwargs)


def _looking_first(row: Any, patch: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = Call(function, function, args, kwargs)
    return _remedy(row, patch, call) if row.when(call) else function(*args, **kwargs)


def _calling_first(row: Workaround, patch: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if not re.search(messages.REFUSED_INPUT, str(error)):
            raise
    return _remedy(row, patch, Call(function, function, args, kwargs))


def _remedy(row: Workaround, patch: str, call: Call) -> Any:
    if row.remedy is None or call.native is None:
        return trips.on_cpu(call.function, call.args, call.kwargs, patch, row.fault)
    result = row.remedy(call)
    what = f"{operands.name_of(call.function)} worked around ({row.fault})"
    events.record(patch, "workaround", what, nbytes=operands.nbytes(result))
    return result
