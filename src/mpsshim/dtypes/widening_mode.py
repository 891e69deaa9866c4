"""The workings of `mpsshim.float64_on_cpu`: a mode that runs every op on wide CPU copies."""

import contextlib
import time
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mpsshim.dtypes import modes, narrowing, policy
from mpsshim.dtypes.damage import checked_cast
from mpsshim.dtypes.request import DOUBLES, double_of
from mpsshim.dtypes.wide_copies import WideCopies
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import mapping, operands, signatures, subclasses
from mpsshim.pytorch.internals import HOOKS_ATTRIBUTE, device_constructors
from mpsshim.pytorch.operands import CPU, MPS, Args, Kwargs, is_inexact
from mpsshim.recording import events

_NAME = "float64_on_cpu"
# These concern the tensor itself rather than its values.
_OWN_ATTRIBUTES = {"grad", "is_leaf", "grad_fn", "requires_grad", HOOKS_ATTRIBUTE}
_OWN_METHODS = {"requires_grad_", "register_hook", "retain_grad", "__hash__", "__set__"}
_CASTS = {"float", "half", "bfloat16", "cfloat", "to", "type", "view"}


def call_in_float64(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call a function under the mode, and send its results home.

    Tensor arguments are widened at once, for code that the mode cannot reach.
    Lists and dicts are passed as they are, so that changes to them reach the caller.
    """
    started, mode = time.perf_counter(), _Widening()
    copies = mode.copies

    def widened(value: Any) -> Any:
        if isinstance(value, tuple):
            items = [widened(item) for item in value]
            is_changed = any(a is not b for a, b in zip(items, value, strict=True))
            return operands.rebuilt(value, items) if is_changed else value
        return copies.get(value) if isinstance(value, Tensor) else value

    given = list(operands.tensors((args, kwargs)))
    home = next((t.device for t in given if not t.is_cpu), None)
    dtypes = {t.dtype for t in given if is_inexact(t)}
    try:
        wide_args, wide_kwargs = widened(args), {k: widened(v) for k, v in kwargs.items()}
        with mode:
            result = function(*wide_args, **wide_kwargs)
    finally:
        copies.finish()
    device = home or copies.device or (MPS if mode.named_mps else CPU)
    dtypes = dtypes or {d for d in copies.dtypes if d.is_floating_point or d.is_complex}
    keeps_float64 = bool(dtypes & DOUBLES) or not (dtypes or device.type == "mps")
    result = operands.map_results(lambda t: _sent_home(t, device, keeps_float64), result)
    if device != CPU:
        what = f"{getattr(function, '__qualname__', 'a function')} ran in float64 on the CPU"
        size, seconds = copies.nbytes + operands.nbytes(result), time.perf_counter() - started
        events.record(_NAME, "cpu", what, nbytes=size, seconds=seconds, message="float64-on-cpu")
    return result


def _sent_home(t: Tensor, device: torch.device, keeps_float64: bool) -> Tensor:
    """A result on the inputs' device, in their precision if that device can have it."""
    if t.dtype not in DOUBLES or not t.is_cpu:
        return t.to(device)
    if keeps_float64 and (device.type != "mps" or policy.can_host()):
        with modes.float64("exact") if device.type == "mps" else contextlib.nullcontext():
            return policy.move(t, device, _NAME)
    return checked_cast(t, narrowing.stand_in(t.dtype)).to(device)


class _Widening(TorchFunctionMode):
    """Gives every op wide CPU copies of its operands, and passes on what it writes to them."""

    def __init__(self) -> None:
        super().__init__()
        self.copies = WideCopies()
        self.named_mps = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = subclasses.torch_name(func), kwargs or {}
        if not name:  # the program's own function, whose writes `finish` finds
            wide_args, wide_kwargs = operands.map_tensors(self.copies.get, (args, kwargs))
            return func(*wide_args, **wide_kwargs)
        attribute = getattr(func.__self__, "__name__", None) if name == "__get__" else None
        if attribute in _OWN_ATTRIBUTES or name in _OWN_METHODS:
            if name == "__set__" and isinstance(args[1], Tensor):
                self.copies.forget(args[0])
                args = (args[0], args[1].to(args[0].dtype).to(args[0].device))
            return func(*args, **kwargs)
        if func in device_constructors() and kwargs.get("device") is None:
            kwargs = {**kwargs, "device": CPU}

        def in_float64(*wide_args: Any, **wide_kwargs: Any) -> Any:
            result = func(*wide_args, **wide_kwargs)
            is_narrow = isinstance(result, Tensor) and result.dtype is not double_of(result.dtype)
            if is_narrow and name not in _CASTS and kwargs.get("dtype") is None:
                return _again_in_float64(func, wide_args, wide_kwargs, result)
            return result

        return mapping.call_on_copies(
            func,
            args,
            kwargs,
            self.copies.get,
            adapt=self._for_cpu,
            via=in_float64,
            write_back=self.copies.write_back,
        )

    def _for_cpu(self, argument: Any) -> Any:
        self.named_mps = self.named_mps or operands.names_mps(argument)
        return operands.for_cpu(argument)


def _again_in_float64(func: Function, args: Args, kwargs: Kwargs, narrow: Tensor) -> Any:
    """Repeat a call whose result took the default dtype, which other threads share.

    It is a factory's, or integers or Python numbers were promoted.
    """
    wide, name = double_of(narrow.dtype), operands.name_of(func)

    def promoted(value: Any) -> Any:
        if name == "where" and isinstance(value, (float, complex)):
            return torch.tensor(value, dtype=wide, device=CPU)
        is_condition = name == "where" and getattr(value, "dtype", None) is torch.bool
        is_integer = isinstance(value, Tensor) and not (is_inexact(value) or is_condition)
        return value.to(torch.float64) if is_integer else value

    with contextlib.suppress(TypeError, RuntimeError):
        if func in device_constructors() or signatures.is_factory(name):
            return func(*args, **{**kwargs, "dtype": wide})
        return func(*map(promoted, args), **{key: promoted(v) for key, v in kwargs.items()})
    return narrow.to(wide)
