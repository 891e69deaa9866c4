"""Work around faulty kernels. A row gives the op, the condition, the versions and the remedy."""

import collections
import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.overrides import has_torch_function

from mpsshim.base import versions
from mpsshim.ops import cpu_fallback
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, kernels, operands, private_calls
from mpsshim.pytorch.internals import Key, OpOverload
from mpsshim.pytorch.operands import Args, Kwargs
from mpsshim.recording import events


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
    """One known fault, and what to do about it.

    `ops` are intercepted in the dispatcher. `functions` (paths under `torch`) are wrapped in Python,
    which is cheaper but misses backward. With no `when`, an op always gets the remedy. With no
    `remedy`, the call runs on the CPU.
    A function that is called all the time gets a `screen`: a very cheap test that takes the
    function's own arguments. Only if that passes, and the operands are on MPS, is `when` asked; the
    `Call` then names the op of the function's name. Rows with one screen share one wrapper.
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
    screen: Callable[..., bool] | None = None
    records_itself: bool = False  # its remedy may turn out to have nothing to repair
    about_strides: bool = False  # torch 2.4 then acts as on macOS 14: it has no strided path

    def is_needed(self) -> bool:
        """Whether this machine has the fault."""
        return self._is_needed(versions.torch_is, lambda v: versions.macos_at_least(*v))

    def is_needed_on(self, torch: tuple[int, int], macos: tuple[int, int]) -> bool:
        """Whether a Mac with these releases, each as (major, minor), has the fault."""
        torch_is = functools.partial(versions.matches, f"{torch[0]}.{torch[1]}.0")
        return self._is_needed(torch_is, lambda version: macos >= version)

    def _is_needed(
        self, torch_is: Callable[[str], bool], macos_at_least: Callable[[tuple[int, int]], bool]
    ) -> bool:
        def reaches(version: tuple[int, int]) -> bool:
            is_capped = self.about_strides and version >= (15, 0) and torch_is("<2.5")
            return not is_capped and macos_at_least(version)

        return (
            torch_is(self.torch)
            and (self.macos_from is None or reaches(self.macos_from))
            and (self.macos_below is None or not reaches(self.macos_below))
        )


class Screen(NamedTuple):
    """The wrapper that the rows with one `screen` share on one function."""

    op: str  # the dispatcher's name for the function
    test: Function
    wrapper: Function


def install(edits: Edits, rows: Iterable[Workaround]) -> list[Screen]:
    """Apply the rows that this machine needs or, if the patch is `on`, all of them."""
    internals.optional(edits, "Python kernels")
    screened: dict[tuple[str, Function], list[Workaround]] = collections.defaultdict(list)
    for row in rows:
        if not (edits.forced or row.is_needed()):
            continue
        for name in overloads_of(row.ops) if internals.has("Python kernels") else ():
            kernels.intercept(edits, name, functools.partial(_kernel, row, edits.name), rank=1)
        for path in row.functions.split():
            if row.screen:
                screened[path, row.screen].append(row)
            else:
                _wrap(edits, path, functools.partial(_check_before_call, row, edits.name))
    screens = []
    for (path, test), sharing in screened.items() if internals.has("Python kernels") else ():
        op = f"aten::{path.rpartition('.')[2].strip('_')}"
        screens.append(Screen(op, test, _screening(test, sharing, edits.name, kernels.resolve(op))))
        _wrap(edits, path, screens[-1].wrapper)
    return screens


def overloads_of(ops: str) -> list[str]:
    """The overloads to intercept: those with a CPU kernel or, if an op has none, its composite ones."""
    found = []
    for op in ops.split():
        names = kernels.overloads(f"aten::{op}")
        own = [n for n in names if kernels.has_kernel(n, Key.CPU)]
        found += own or [n for n in names if not n.endswith(".out")]
    return found


def _wrap(edits: Edits, path: str, wrapper: Function) -> None:
    owner, _, name = f"torch.{path}".rpartition(".")
    edits.wrap(pkgutil.resolve_name(owner), name, wrapper)


def _screening(screen: Function, rows: list[Workaround], patch: str, op: OpOverload) -> Function:
    """A wrapper that asks `screen` before it asks the rows, and the last of those first.

    A call that `__torch_function__` will take is seen again when that handler makes it.
    """
    jit_trace = private_calls.jit_trace

    def wrapper(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if has_torch_function((*args, *kwargs.values()) if kwargs else args):
            return function(*args, **kwargs)
        try:
            is_suspect = (
                private_calls.untraced(screen, *args, **kwargs)
                if jit_trace()
                else screen(*args, **kwargs)
            )
        except Exception:  # torch will say what is wrong with the arguments
            is_suspect = False
        if is_suspect and _are_dense_on_mps(args, kwargs):
            return ask(rows, function, *args, **kwargs)
        return function(*args, **kwargs)

    def ask(left: list[Workaround], function: Function, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(op, function, args, kwargs)
        for index in reversed(range(len(left))):
            row, when = left[index], left[index].when
            if when is None or (private_calls.untraced(when, call) if jit_trace() else when(call)):
                if index:
                    call.native = functools.partial(ask, left[:index], function)
                return _remedy(row, patch, call)
        return function(*args, **kwargs)

    return wrapper


def _are_dense_on_mps(args: Args, kwargs: Kwargs) -> bool:
    for t in (*args, *kwargs.values()):
        if isinstance(t, torch.Tensor) and (
            not t.is_mps or t.layout is not torch.strided or t.is_nested
        ):
            return False
    return True


def _kernel(
    row: Workaround,
    patch: str,
    op: OpOverload,
    native: kernels.Native,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    call = Call(op, native, args, kwargs)
    if row.when is None or row.when(call):
        return _remedy(row, patch, call)
    if native is None:
        return cpu_fallback.on_cpu(op, args, kwargs, patch, "no MPS kernel")
    return native(*args, **kwargs)


def _check_before_call(
    row: Workaround, patch: str, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    call = Call(function, function, args, kwargs)
    return _remedy(row, patch, call) if row.when and row.when(call) else function(*args, **kwargs)


def _remedy(row: Workaround, patch: str, call: Call) -> Any:
    if row.remedy is None or call.native is None:
        return cpu_fallback.on_cpu(call.function, call.args, call.kwargs, patch, row.fault)
    result = row.remedy(call)
    if not row.records_itself:
        what = f"{operands.name_of(call.function)} worked around ({row.fault})"
        events.record(patch, "workaround", what, nbytes=operands.nbytes(result))
    return result
