"""A wrapper that passes for the function inside it: in comparisons, pickles and TorchScript."""

import ctypes
import functools
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import wrapt

from mpsshim.patching import pause
from mpsshim.patching.rebinding import Name

if not hasattr(wrapt, "BaseObjectProxy") or not hasattr(wrapt, "unwrap_object"):
    raise ImportError(f"mpsshim needs wrapt 2.4 or newer, and {wrapt.__file__} is older")

Function = Callable[..., Any]  # of a signature that a wrapper only passes on


_as_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyInstanceMethod_New", ctypes.pythonapi)
)


class Layer(NamedTuple):
    """One patch's wrapper. Layers of a higher rank are called first."""

    rank: int
    owner: str
    wrapper: Function | None  # called as wrapper(wrapped, *args, **kwargs); None while dormant
    stays: bool  # whether it is called during a pause


class Handle(wrapt.BaseObjectProxy):  # type: ignore[type-arg]
    """Stands in for a callable. Each has a class of its own, whose `__call__` is the layers bound
    to the original, so that a call costs one Python frame a layer, and none without layers."""

    def __init__(self, wrapped: Any, owner: Any, name: str) -> None:
        super().__init__(wrapped)
        self._self_home = (owner, name)
        self._self_layers: dict[str, Layer] = {}
        self._self_imported: list[Name] = []

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "__wrapped__":  # wrapt has spliced out the wrapper below this one
            _link(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickled by name, so that it loads where mpsshim is not installed."""
        if (recipe := _originals_recipe(self)) is not None:
            return recipe
        owner, name = self._self_home
        if isinstance(owner, types.ModuleType):
            return pkgutil.resolve_name, (f"{owner.__name__}:{name}",)
        return getattr, (owner, name)

    def __copy__(self) -> "Handle":
        return self

    def __deepcopy__(self, memo: object) -> "Handle":
        return self

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class _MethodHandle(Handle):
    def __get__(self: Any, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class _ClassHandle(Handle):
    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __subclasscheck__(self, subclass: type) -> bool:
        return issubclass(subclass, self.__wrapped__)


def new_handle(wrapped: Any, owner: Any, name: str) -> Handle:
    if not callable(wrapped):
        raise TypeError(f"{getattr(owner, '__name__', owner)}.{name} is no longer callable")
    base: Any = Handle
    if isinstance(wrapped, type):
        base = _ClassHandle
    elif hasattr(type(wrapped), "__get__") and not isinstance(wrapped, staticmethod):
        base = _MethodHandle
    handle: Handle = type(base)("Handle", (base,), {})(wrapped, owner, name)
    _link(handle)
    builtins = sys.modules.get("torch.jit._builtins")  # TorchScript knows functions by identity
    if builtins and (op := builtins._find_builtin(wrapped)):
        builtins._register_builtin(handle, op)
    return handle


def hold(handle: Handle, is_wrapping: bool) -> None:
    """Have a class bind a native method's handle in C, or no longer: `__get__` costs a frame."""
    owner, name = handle._self_home
    held = vars(owner).get(name)
    if is_wrapping and held is handle and type(handle.__wrapped__) is types.MethodDescriptorType:
        setattr(owner, name, _as_method(handle))
    elif not is_wrapping and getattr(held, "__func__", None) is handle:
        setattr(owner, name, handle)


def add_layer(handle: Handle, layer: Layer) -> None:
    handle._self_layers[layer.owner] = layer
    _link(handle)


def remove_layer(handle: Handle, owner: str) -> bool:
    """Returns whether other layers are left."""
    handle._self_layers.pop(owner, None)
    _link(handle)
    return bool(handle._self_layers)


def original(function: Function) -> Function:
    """The function inside a handle; any other function as it is."""
    return function.__wrapped__ if isinstance(function, Handle) else function


def _originals_recipe(handle: Handle) -> Any:
    """What the original is pickled as, if loading that gives the handle.

    The same bytes keep cache keys, and the allow-lists of `weights_only` loading, valid.
    """
    wrapped: Any = handle.__wrapped__
    is_native = isinstance(wrapped, types.BuiltinFunctionType)
    recipe = wrapped.__reduce__() if is_native else getattr(wrapped, "__qualname__", "")
    if isinstance(recipe, str):
        loaded: object = sys.modules.get(getattr(wrapped, "__module__", None) or "")
        for name in recipe.split("."):
            loaded = getattr(loaded, name, None)
    else:
        loaded = recipe[0](*recipe[1])
    return recipe if loaded is handle else None


def _link(handle: Handle) -> None:
    layers = sorted(handle._self_layers.values())
    running = _chain(handle.__wrapped__, layers)
    paused = _chain(handle.__wrapped__, [layer for layer in layers if layer.stays])
    pause.add(type(handle), pause.Switch(type(handle), "__call__", running, paused))
    if all(layer.stays or layer.wrapper is None for layer in layers):
        del pause.switches[type(handle)]  # a pause changes nothing


def _chain(wrapped: Any, layers: list[Layer]) -> object:
    call = wrapped
    for layer in layers:
        if layer.wrapper is not None:
            if call is not wrapped:  # a wrapper may read the name of what it wraps
                call.__name__ = getattr(wrapped, "__func__", wrapped).__name__
            call = functools.partial(layer.wrapper, call)
    return staticmethod(call)
