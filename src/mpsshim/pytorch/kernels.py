"""Intercept an op's MPS kernel in Python, for backward, TorchScript and C++ callers too.

The native kernel is always reached through the dispatcher, which frees the GIL. One that is called
from under ours, by `torch.library.get_kernel`, keeps it. That can deadlock: any kernel may wait for
the GPU, if only to free memory, and from torch 2.13 Metal's thread needs the GIL to end an upload.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from mpsshim.patching import facts, pause
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, mapping, operands
from mpsshim.pytorch.internals import Key, OpOverload, schema_of

Native = Function | None  # the kernel that would have run; None if MPS has none
Handler = Function  # called as handler(op, native, *args, **kwargs)

_EXPLICIT = (Key.CompositeExplicitAutogradNonFunctional, Key.CompositeExplicitAutograd)
_NUMBERS = frozenset((bool, int, float, complex))
RUN_ON_MPS = (Key.MPS, Key.CompositeImplicitAutograd, *_EXPLICIT)  # a kernel on any of these


def has_kernel(name: str, key: Any) -> bool:
    return bool(internals.has_kernel(name, key))


@functools.cache
def resolve(name: str) -> OpOverload:
    """The overload that the dispatcher calls `aten::sum.dim_IntList`."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    op: OpOverload = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    return op


def forget_schemas() -> None:
    for cached in (resolve, _tensor_positions):
        cached.cache_clear()


def overloads(packet: str) -> list[str]:
    """The dispatcher's names for the overloads of an op such as `aten::sum`."""
    schemas = internals.schemas_of(packet)
    names = (f"{packet}.{schema.overload_name}".rstrip(".") for schema in schemas)
    return [name for name in names if internals.is_op(name)]


@functools.cache
def main_overload(packet: str) -> str:
    """The name of an op's default overload or, if it has none, of its first."""
    return packet if internals.is_op(packet) else overloads(packet)[0]


@functools.cache
def positional_names(op: OpOverload) -> list[str]:
    return [a.name for a in schema_of(op).arguments if not a.kwarg_only]


def input_names(op: OpOverload) -> list[str]:
    """The names of an op's arguments, other than its `out=` tensors."""
    return [a.name for a in schema_of(op).arguments if not a.is_out]


def has_outputs(op: OpOverload) -> bool:
    return any(a.is_out for a in schema_of(op).arguments)


def intercept(
    edits: Edits,
    name: str,
    handler: Handler,
    rank: int = 0,
    above_autograd: bool = False,
    backend: str = "MPS",
) -> None:
    """Handle an overload's MPS calls. Handlers of a higher rank come first, then later patches.

    A composite op is taken above autograd, so its handler must be differentiable. `above_autograd`
    asks for that even where MPS has a kernel for the composite.
    """
    internals.require("Python kernels")
    site = _sites.setdefault((name, backend), _Site(name, backend))
    entry = _Entry((rank, edits.rank), above_autograd, handler)

    def add(edits: Edits) -> None:
        edits.on_undo(functools.partial(site.remove, entry))
        site.add(entry)

    if is_missing(name):
        add(edits)
    else:  # it may stand on `BackendSelect`, through which the CPU's calls pass too
        edits.when(facts.MPS_IS_USED, add)


def intercept_on_every_device(edits: Edits, name: str, handler: Handler) -> None:
    """Handle an overload's calls below autograd, in every thread and whatever their device."""
    op = resolve(name)

    def select(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        native = functools.partial(op.redispatch, keys.remove(Key.BackendSelect))
        return handler(op, native, *_as_declared(name, args), **kwargs)

    register(edits, name, Key.BackendSelect, select, with_keys=True)
    edits.put(_on_every_device, name, select)  # a site may yet register over it


def register(edits: Edits, name: str, key: Any, kernel: Function, with_keys: bool = False) -> None:
    """Put a bare kernel over whatever an overload has on a key."""
    library = internals.new_library("IMPL", name.partition("::")[0], "")
    edits.on_undo(library.reset)
    with _override_warning_hidden() if has_kernel(name, key) else contextlib.nullcontext():
        library.impl(name, key, kernel, with_keys)


def take_free_key(edits: Edits, key_name: str) -> Any:
    """Have every op skip a key that torch does not use, until it gets a kernel there. Only once."""
    key = internals.parse_key(key_name)
    others = internals.new_library("IMPL", "_", key_name)
    edits.on_undo(others.reset)
    others.fallback_fallthrough()
    internals.skip_in_higher_order_ops(edits, key)
    return key


def intercept_on_free_key(edits: Edits, key_name: str, name: str, handler: Function) -> None:
    """Handle an overload's calls while a free key is on, as `handler(native, *args, **kwargs)`."""
    key = take_free_key(edits, key_name)

    def native(*args: Any, **kwargs: Any) -> Any:
        # `redispatch` would refuse a wrapped number.
        with internals.exclude_key(key, True), internals.without_torch_function():
            return resolve(name)(*args, **kwargs)

    register(edits, name, key, functools.partial(handler, native))


def is_ours(name: str) -> bool:
    return (name, "MPS") in _sites and bool(_sites[name, "MPS"].entries)


def is_missing(name: str) -> bool:
    """Whether MPS has no way to run an overload, our own kernels aside."""
    if is_ours(name):
        return _sites[name, "MPS"].native is None
    return not any(has_kernel(name, key) for key in RUN_ON_MPS)


class _Entry(NamedTuple):
    rank: tuple[int, int]  # the handler's own, and then its patch's
    above_autograd: bool
    handler: Handler


class _Site:
    """The one registration that all the handlers of an overload share."""

    def __init__(self, name: str, backend: str) -> None:
        self.name, self.key = name, getattr(Key, backend)
        self.entries: list[_Entry] = []
        self.library: Any = None
        self.native: Any = None
        self.chain: Any = None
        self.tensors_end = 0  # the arguments from this position on cannot be wrapped numbers
        self.levels: set[bool] = set()

    def add(self, entry: _Entry) -> None:
        self.entries = sorted([*self.entries, entry], key=lambda e: e.rank)
        self._register()

    def remove(self, entry: _Entry) -> None:
        self.entries = [e for e in self.entries if e is not entry]
        self._register()

    def _register(self) -> None:
        levels, self.chain = {entry.above_autograd for entry in self.entries}, None
        if levels == self.levels:  # another thread may be inside the kernel
            return
        if self.library is not None:
            self.library.reset()
        self.library, self.levels = None, levels
        if not self.entries:
            return
        keys, self.native = self._plan()
        self.tensors_end = max(_tensor_positions(self.name), default=-1) + 1
        # Not torch.library.Library, which takes a stack trace for each of our hundreds of ops.
        self.library = internals.new_library("IMPL", self.name.partition("::")[0], "")
        for key in keys:
            register = functools.partial(self.library.impl, self.name, key)
            if key == Key.BackendSelect:
                register(self._select, True)
            elif has_kernel(self.name, key):
                with _override_warning_hidden():
                    register(self._run)
            else:
                register(self._run)

    def _plan(self) -> tuple[list[Any], Any]:
        """Where to register, and how to reach the kernel that would have run."""
        name, op, own = self.name, resolve(self.name), has_kernel(self.name, self.key)
        if has_kernel(name, Key.CompositeImplicitAutograd) and (
            not own or any(entry.above_autograd for entry in self.entries)
        ):
            generic = internals.kernel_for(op, Key.CompositeImplicitAutograd)
            return [getattr(Key, f"Autograd{self.key.name}"), self.key], generic
        # A structured op's generic kernel allocates the result and calls the `.out` kernel.
        if any(has_kernel(name, key) for key in (_EXPLICIT[:1] if own else _EXPLICIT)):
            generic = internals.redispatcher(op, Key.Undefined)  # no backend has that key
            return [self.key], generic
        if own:  # register on BackendSelect instead, and redispatch to the MPS kernel
            return [Key.BackendSelect], internals.redispatcher(op, self.key)
        return [self.key], None

    def _select(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.name in _on_every_device:
            return _on_every_device[self.name](keys, *args, **kwargs)
        below = keys.remove(Key.BackendSelect)
        if below.highestPriorityTypeId() == self.key:
            return self._run(*args, **kwargs)
        return resolve(self.name).redispatch(below, *_as_declared(self.name, args), **kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        chain = (self.native or self._as_if_missing) if pause.is_on else self.chain
        if chain is None:  # built at the first call: most ops are never called
            op, chain = resolve(self.name), self.native
            for _, _, handler in self.entries:
                chain = functools.partial(handler, op, chain)
            self.chain = chain
        if not _NUMBERS.isdisjoint(map(type, args[: self.tensors_end])):
            args = _as_declared(self.name, args)
        return chain(*args, **kwargs)

    def _as_if_missing(self, /, *args: Any, **kwargs: Any) -> Any:
        """What torch does with an op that has no kernel."""
        if os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") != "0":
            op, upload = resolve(self.name), lambda t: t.to(operands.MPS)
            return mapping.call_on_copies(
                op, args, kwargs, torch.Tensor.cpu, receive=upload, adapt=operands.for_cpu
            )
        raise NotImplementedError(
            f"The operator '{self.name}' is not currently implemented for the MPS device."
        )


@contextlib.contextmanager
def _override_warning_hidden() -> Iterator[None]:
    """Hide torch's warning that a kernel is overridden, which it gives once.

    The filters are changed only that once, since each change makes other warnings show again.
    """
    global _has_overridden
    if _has_overridden and not torch.is_warn_always_enabled():
        yield
        return
    _has_overridden = True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _as_declared(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Turn numbers back into tensors where the schema has one: a Python kernel gets them unwrapped."""
    for position in _tensor_positions(name):
        if position < len(args) and isinstance(args[position], (int, float, complex)):
            like = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
            dtype = None if like is None else torch.result_type(like, args[position])
            number = torch.tensor(args[position], dtype=dtype, device="cpu")
            args = (*args[:position], number, *args[position + 1 :])
    return args


@functools.cache
def _tensor_positions(name: str) -> list[int]:
    arguments = enumerate(schema_of(resolve(name)).arguments)
    return [index for index, argument in arguments if isinstance(argument.type, torch.TensorType)]


_has_overridden = False
_on_every_device: dict[str, Function] = {}
_sites: dict[tuple[str, str], _Site] = {}
