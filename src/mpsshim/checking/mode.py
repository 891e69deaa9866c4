"""The one dispatch mode, which passes every op through the patches that watch."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from mpsshim.checking.patterns import computes_values, may_copy
from mpsshim.patching import pause
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import compiler, internals, operands
from mpsshim.pytorch.internals import LightDispatchMode, OpOverload
from mpsshim.pytorch.operands import Args, Kwargs

Proceed = Callable[[OpOverload, Args, Kwargs], Any]
Handler = Callable[[Proceed, OpOverload, Args, Kwargs], Any]


def _call(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    return op(*args, **kwargs)


class _ThreadState(threading.local):
    is_paused = False


class Watcher(LightDispatchMode):
    """Gives the handlers, highest rank first, each op that does more than allocate or view."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._handlers: dict[int, Handler] = {}
        self._chain: Proceed = _call
        self._computes: dict[int, bool] = {}  # by id, since an op's hash is computed in Python
        self._copying: set[int] = set()
        self._thread = _ThreadState()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise `torch.compile` gives up while this mode is on

    @property
    def is_active(self) -> bool:
        return bool(self._handlers)

    def set_handler(self, rank: int, handler: Handler | None) -> None:
        if handler is None:
            del self._handlers[rank]
        else:
            self._handlers[rank] = handler
        chain: Proceed = _call
        for _, each in sorted(self._handlers.items()):
            chain = functools.partial(each, chain)
        self._chain = chain

    def run(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function under this mode, in a thread or a branch that has not inherited it."""
        internals.push_mode(self)
        try:
            with self.paused(False):
                return function(*args, **kwargs)
        finally:
            if internals.current_mode() is self:
                internals.pop_mode(None)

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        """Let this thread's ops through unchecked."""
        before, self._thread.is_paused = self._thread.is_paused, is_paused
        try:
            yield
        finally:
            self._thread.is_paused = before

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            computes = self._computes[id(op)]
        except KeyError:
            computes = self._computes[id(op)] = computes_values(op)
            if may_copy(op):
                self._copying.add(id(op))
        try:
            is_fake = internals.count_modes() and compiler.active_fake_mode()
            if types or is_fake or not isinstance(op, OpOverload):
                return op(*args, **(kwargs or {}))
            with internals.without_torch_function():  # C++ made the call, and would ask no subclass
                is_watching = not (pause.is_on or self._thread.is_paused)
                if computes and is_watching:
                    return self._chain(op, args, kwargs or {})
                if id(op) in self._copying and is_watching and self._handlers:
                    parts = internals.Key.CompositeImplicitAutograd
                    return self.run(internals.kernel_for(op, parts), *args, **(kwargs or {}))
                return op(*args, **kwargs) if kwargs else op(*args)
        except RuntimeError:
            # Most ops refuse numbers alone, as which the constants of a traced graph arrive.
            if not isinstance(op, OpOverload) or list(operands.tensors(args)):
                raise
            rewrapped = operands.with_numbers_as_tensors(op, args)
            if not list(operands.tensors(rewrapped)):
                raise
        return op(*rewrapped, **(kwargs or {}))


hidden = internals.without_dispatch_modes  # keeps a check's own ops from other modes
