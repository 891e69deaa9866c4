"""The workings of `mpsshim.float64_on_cpu`."""

import contextlib
import dataclasses
import time
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mpsshim.dtypes.damage import checked_cast
from mpsshim.dtypes.narrowing import stand_in
from mpsshim.dtypes.request import DOUBLES, double_of
from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import device_constructors, version_of
from mpsshim.pytorch.operands import CPU, MPS, Args, Kwargs
from mpsshim.recording import events

# These concern the tensor itself rather than its values.
_OWN_ATTRIBUTES = {"grad", "data", "is_leaf", "grad_fn", "requires_grad", "_backward_hooks"}
_OWN_METHODS = {"requires_grad_", "register_hook", "retain_grad", "__hash__"}
_CASTS = {"float", "half", "bfloat16", "cfloat", "to", "type"}


def call_in_float64(function: Any, args: Args, kwargs: Kwargs) -> Any:
    started, mode = time.perf_counter(), _Widening()
    wide_args, wide_kwargs = operands.map_tensors(mode.widen, (args, kwargs))
    with mode:
        result = function(*wide_args, **wide_kwargs)
    mode.write_back()
    originals = [twin.original for twin in mode.twins.values()]
    device = next((t.device for t in originals if not t.is_cpu), MPS if mode.named_mps else CPU)
    inputs = [t for t in operands.tensors((args, kwargs)) if _is_inexact(t)] or originals
    keeps_float64 = device.type != "mps" and (not inputs or any(t.dtype in DOUBLES for t in inputs))

    def send(t: Tensor) -> Tensor:
        if t.dtype in DOUBLES and not keeps_float64:
            t = checked_cast(t, stand_in(t.dtype))
        return t.to(device)

    result = operands.map_tensors(send, result)
    if device != CPU:
        what = f"{getattr(function, '__qualname__', 'a function')} ran in float64 on the CPU"
        size, seconds = operands.nbytes((originals, result)), time.perf_counter() - started
        events.record("float64_on_cpu", "cpu", what, nbytes=size, seconds=seconds)
    return result


@dataclasses.dataclass
class _Twin:
    """A tensor and its wide copy, with their versions when they last agreed."""

    original: Tensor
    copy: Tensor
    versions: tuple[int, int] = (0, 0)

    def agree(self) -> None:
        self.versions = (version_of(self.original), version_of(self.copy))

    def refresh(self) -> None:
        self.copy.data.copy_(self.original.detach().to(CPU))
        self.agree()


class _Widening(TorchFunctionMode):
    """Gives every op wide CPU copies of its operands, and passes on what it writes to them."""

    def __init__(self) -> None:
        super().__init__()
        self.twins: dict[int, _Twin] = {}
        self.named_mps = False

    def widen(self, t: Tensor) -> Tensor:
        if t.is_cpu and (t.dtype in DOUBLES or not _is_inexact(t)):
            return t
        twin = self.twins.get(id(t))
        if twin is None or twin.copy.requires_grad != t.requires_grad:
            # An inference tensor has no version by which a write could be seen.
            with torch.inference_mode(False), torch.set_grad_enabled(t.requires_grad):
                copy = t.to(CPU, copy=True).to(double_of(t.dtype))
            twin = self.twins[id(t)] = _Twin(t, copy)
            twin.agree()
        elif twin.versions[0] != version_of(t):
            twin.refresh()
        return twin.copy

    def write_back(self, unversioned: Args = ()) -> None:
        for twin in list(self.twins.values()):
            silent = any(twin.copy is t for t in unversioned)
            if version_of(twin.copy) == twin.versions[1] and not silent:
                continue
            original = twin.original
            with torch.set_grad_enabled(torch.is_grad_enabled() and not original.is_leaf):
                (original.data if silent else original).copy_(twin.copy.to(original.dtype))
            twin.agree()
            storage = original.untyped_storage()
            for other in self.twins.values():
                if other is not twin and other.original.untyped_storage() is storage:
                    other.refresh()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else None
        if attribute in _OWN_ATTRIBUTES or name in _OWN_METHODS:
            if name == "__set__" and isinstance(args[1], Tensor):
                self.twins.pop(id(args[0]), None)
                args = (args[0], args[1].to(args[0].dtype).to(args[0].device))
            return func(*args, **kwargs)
        args = tuple(map(self._prepared, args))
        kwargs = {key: self._prepared(value) for key, value in kwargs.items()}
        if func in device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = CPU
        result = func(*args, **kwargs)
        if name in ("batch_norm", "instance_norm"):  # they update statistics without saying so
            self.write_back(
                tuple(t for t in operands.tensors((args[1:], kwargs)) if not t.requires_grad)
            )
        elif name.endswith("_") or "out" in kwargs or kwargs.get("inplace"):
            self.write_back()
        is_narrow = isinstance(result, Tensor) and result.dtype is not double_of(result.dtype)
        if is_narrow and name not in _CASTS and kwargs.get("dtype") is None:
            return _again_in_float64(func, args, kwargs, result)
        return result

    def _prepared(self, value: Any) -> Any:
        if operands.names_mps(value):
            self.named_mps = True
            return CPU
        if isinstance(value, torch.Generator):
            return operands.cpu_generator(value)
        return operands.map_tensors(self.widen, value)


def _again_in_float64(func: Any, args: Args, kwargs: Kwargs, narrow: Tensor) -> Any:
    """The result took the default dtype: it is a factory's, or integers were promoted."""
    wide = double_of(narrow.dtype)
    with contextlib.suppress(TypeError, RuntimeError):
        if func in device_constructors():
            return func(*args, **{**kwargs, "dtype": wide})
        if args and isinstance(args[0], Tensor):
            return func(args[0].to(torch.float64), *args[1:], **kwargs)
    return narrow.to(wide)


def _is_inexact(t: Tensor) -> bool:
    return t.is_floating_point() or t.is_complex()
