"""Put Python in front of an op's MPS kernel. It sees backward, TorchScript and C++ callers too."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...edits import Edits

Key = torch._C.DispatchKey
Handler = Callable[..., Any]  # called as handler(op, native, *args, **kwargs)

_EXPLICIT = (Key.CompositeExplicitAutogradNonFunctional, Key.CompositeExplicitAutograd)
RUN_ON_MPS = (Key.MPS, Key.CompositeImplicitAutograd, *_EXPLICIT)  # a kernel on any of these


def has_kernel(name: str, key: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


@functools.cache
def resolve(name: str) -> Any:
    """The overload that the dispatcher calls `aten::sum.dim_IntList`."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def overloads(packet: str) -> list[str]:
    """The dispatcher's names for the overloads of an op such as `aten::sum`."""
    schemas = torch._C._jit_get_schemas_for_operator(packet)
    names = (f"{packet}.{schema.overload_name}".rstrip(".") for schema in schemas)
    return [name for name in names if torch._C._dispatch_has_kernel(name)]


def intercept(
    edits: Edits,
    name: str,
    handler: Handler,
    rank: int = 0,
    whole: bool = False,
    backend: str = "MPS",
) -> None:
    """Handle an overload's MPS calls. Handlers of a higher rank come first.

    A composite op is taken above autograd, so its handler must be differentiable; `whole` asks for
    that even where MPS has a kernel for the composite.
    """
    site = _sites.setdefault((name, backend), _Site(name, backend))
    entry = (rank, whole, handler)
    edits.on_undo(functools.partial(site.remove, entry))
    site.add(entry)


def is_ours(name: str) -> bool:
    return (name, "MPS") in _sites and bool(_sites[name, "MPS"].entries)


def is_missing(name: str) -> bool:
    """Whether MPS has no way to run an overload, our own kernels aside."""
    if is_ours(name):
        return _sites[name, "MPS"].native is None
    return not any(has_kernel(name, key) for key in RUN_ON_MPS)


class _Site:
    """The one registration that all the handlers of an overload share."""

    def __init__(self, name: str, backend: str) -> None:
        self.name, self.key = name, getattr(Key, backend)
        self.entries: list[tuple[int, bool, Handler]] = []
        self.library: Any = None
        self.native: Any = None
        self.chain: Any = None

    def add(self, entry: tuple[int, bool, Handler]) -> None:
        self.entries = sorted([*self.entries, entry], key=lambda e: e[0])
        self._register()

    def remove(self, entry: tuple[int, bool, Handler]) -> None:
        self.entries = [e for e in self.entries if e is not entry]
        self._register()

    def _register(self) -> None:
        if self.library is not None:
            self.library.reset()
        self.library = self.chain = None
        if not self.entries:
            return
        keys, self.native = self._plan()
        # Not torch.library.Library, which takes a stack trace for each of our hundreds of ops.
        self.library = torch._C._dispatch_library("IMPL", self.name.partition("::")[0], "")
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
        name, own = self.name, has_kernel(self.name, self.key)
        if has_kernel(name, Key.CompositeImplicitAutograd) and (
            not own or any(whole for _, whole, _ in self.entries)
        ):
            return [getattr(Key, f"Autograd{self.key.name}"), self.key], self._via(
                Key.CompositeImplicitAutograd
            )
        keys = torch._C.DispatchKeySet(self.key)
        if own and hasattr(torch.library, "get_kernel"):
            kernel = torch._C._dispatch_get_computed_kernel_for_dispatch_key(name, self.key)
            return [self.key], functools.partial(kernel.call_boxed, keys)
        # A structured op's generic kernel allocates the result and calls the `.out` kernel.
        for key in _EXPLICIT[:1] if own else _EXPLICIT:
            if has_kernel(name, key):
                return [self.key], self._via(key)
        if own:  # before torch 2.9 a kernel cannot be called once overridden: stand one key higher
            return [Key.BackendSelect], lambda *a, **k: resolve(name).redispatch(keys, *a, **k)
        return [self.key], None

    def _via(self, key: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: resolve(self.name)._op_dk(key, *args, **kwargs)

    def _select(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        below = keys.remove(Key.BackendSelect)
        if below.highestPriorityTypeId() == self.key:
            return self._run(*args, **kwargs)
        return resolve(self.name).redispatch(below, *_as_declared(self.name, args), **kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        chain = self.chain
        if chain is None:  # built at the first call: most ops are never called
            op, chain = resolve(self.name), self.native
            for _, _, handler in self.entries:
                chain = functools.partial(handler, op, chain)
            self.chain = chain
        return chain(*_as_declared(self.name, args), **kwargs)


@contextlib.contextmanager
def _override_warning_hidden() -> Iterator[None]:
    """torch warns once. Touching the filters again would make other warnings repeat."""
    global _has_overridden
    if _has_overridden and not torch.is_warn_always_enabled():
        yield
        return
    _has_overridden = True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _as_declared(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A Python kernel is given plain numbers where C++ had wrapped them in tensors."""
    for position in _tensor_positions(name):
        if position < len(args) and isinstance(args[position], (int, float, complex)):
            like = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
            dtype = None if like is None else torch.result_type(like, args[position])
            number = torch.tensor(args[position], dtype=dtype, device="cpu")
            args = (*args[:position], number, *args[position + 1 :])
    return args


@functools.cache
def _tensor_positions(name: str) -> list[int]:
    arguments = enumerate(resolve(name)._schema.arguments)
    return [index for index, argument in arguments if isinstance(argument.type, torch.TensorType)]


_has_overridden = False
_sites: dict[tuple[str, str], _Site] = {}
