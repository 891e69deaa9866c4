"""The workings of `mpsshim.float64_on_cpu`."""

import time
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from ... import events
from . import conversion, operands
from .conversion import NARROW
from .operands import CPU, Args, Kwargs

_LABEL = "float64_on_cpu"


def call_in_float64(function: Any, args: Args, kwargs: Kwargs) -> Any:
    started, mode = time.perf_counter(), _Widening()
    wide_args, wide_kwargs = operands.map_tensors(mode.widen, (args, kwargs))
    with mode:
        result = function(*wide_args, **wide_kwargs)
    originals = [original for original, _, _ in mode.copies.values()]
    device = next((t.device for t in originals if not t.is_cpu), CPU)
    inputs = [t for t in (*operands.tensors((args, kwargs)), *originals) if _is_inexact(t)]
    keeps_float64 = device.type != "mps" and (not inputs or any(t.dtype in NARROW for t in inputs))

    def send(t: Tensor) -> Tensor:
        if t.dtype in NARROW and not keeps_float64:
            t = conversion.checked_cast(t, NARROW[t.dtype])
        return t.to(device)

    for original, copy, version in mode.copies.values():
        if _version(copy) != version:  # the function wrote to it
            with torch.set_grad_enabled(torch.is_grad_enabled() and not original.is_leaf):
                original.copy_(copy.to(original.dtype))
    result = operands.map_tensors(send, result)
    if device != CPU:
        what = f"{getattr(function, '__qualname__', 'a function')} ran in float64 on the CPU"
        size, seconds = operands.nbytes((originals, result)), time.perf_counter() - started
        events.record(_LABEL, "cpu", what, nbytes=size, seconds=seconds)
    return result


class _Widening(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.copies: dict[int, tuple[Tensor, Tensor, int]] = {}  # original, copy, copy's version
        self.made_here: dict[int, Tensor] = {}  # narrow by the function's own choice

    def widen(self, t: Tensor) -> Tensor:
        if id(t) in self.made_here or (t.is_cpu and (t.dtype in NARROW or not _is_inexact(t))):
            return t
        if id(t) not in self.copies:
            # An inference tensor has no version by which a write could be seen.
            with torch.inference_mode(False), torch.set_grad_enabled(t.requires_grad):
                copy = t.to(CPU, copy=True)
                copy = (
                    copy.to(torch.promote_types(t.dtype, torch.float64)) if _is_inexact(t) else copy
                )
            self.copies[id(t)] = (t, copy, _version(copy))
        return self.copies[id(t)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = operands.map_tensors(self.widen, (args, dict(kwargs or {})))
        args = tuple(CPU if _names_mps(arg) else arg for arg in args)
        is_factory = func in _device_constructors()
        if _names_mps(kwargs.get("device")) or (is_factory and kwargs.get("device") is None):
            kwargs = {**kwargs, "device": CPU}
        if is_factory and kwargs.get("dtype") is None:
            random = func.__name__.startswith("rand")
            if func in (torch.rand, torch.randn):
                return func(*args, **{**kwargs, "dtype": torch.float64})
            result = func(*args, **kwargs)
            if random or result.dtype in NARROW or not _is_inexact(result):
                return result
            dtype = torch.promote_types(result.dtype, torch.float64)
            return func(*args, **{**kwargs, "dtype": dtype})
        result = func(*args, **kwargs)
        for t in operands.tensors(result):
            if _is_inexact(t) and t.dtype not in NARROW:
                self.made_here[id(t)] = t
        return result


def _is_inexact(t: Tensor) -> bool:
    return t.is_floating_point() or t.is_complex()


def _names_mps(value: object) -> bool:
    return isinstance(value, (str, torch.device)) and str(value) in ("mps", "mps:0")


def _version(t: Tensor) -> int:
    return 0 if t.is_inference() else t._version
