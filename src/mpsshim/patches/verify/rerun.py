"""Run an op again on the CPU."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes.request import double_of
from mpsshim.patches.verify import comparison
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import operands
from mpsshim.pytorch.gradients import gradients
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import CPU, Args, Kwargs

aten = torch.ops.aten
_thread = threading.local()


def hide_warnings(edits: Edits) -> None:
    """Drop a rerun's warnings as they are shown, since the filters are shared by all threads."""
    edits.wrap_if_present(warnings, "_showwarnmsg", _show_unless_rerunning)


def _show_unless_rerunning(show: Any, /, message: Any) -> None:
    if not getattr(_thread, "is_rerunning", False):
        show(message)


def _quietly(call: Callable[[], Any]) -> Any:
    """Make a call whose warnings are dropped.

    A kernel's warnings wait until the enclosing tensor method returns. That would be the user's
    own call, so this one is made from within `Tensor.apply_`.
    """
    results = []

    def once(value: float) -> float:
        results.append(call())
        return value

    _thread.is_rerunning = True
    try:
        torch.zeros((), dtype=torch.float32, device=CPU).apply_(once)
    finally:
        _thread.is_rerunning = False
    return results[0]


def on_cpu(op: OpOverload, args: Args, kwargs: Kwargs, wide: bool = False) -> list[Tensor] | None:
    """The op's results from copies of these CPU inputs; None if the CPU cannot run it."""

    def widened(dtype: torch.dtype) -> torch.dtype:
        return double_of(dtype) if wide else dtype

    def prepare(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return widened(value)
        if isinstance(value, torch.device):
            return CPU
        return operands.map_tensors(lambda t: t.to(widened(t.dtype), copy=True), value)

    try:
        args, kwargs = tuple(map(prepare, args)), {k: prepare(v) for k, v in kwargs.items()}
        result = _quietly(lambda: _MPS_ONLY.get(op, op)(*args, **kwargs))
    except Exception:
        return None
    return comparison.results_of(op, args, kwargs, result)


def _linear_backward(x: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]) -> list[Tensor]:
    found = [*gradients(aten.linear, [x, weight], grad), grad.reshape(-1, grad.size(-1)).sum(0)]
    return [g for g, keep in zip(found, wanted, strict=True) if keep]


def _max_pool_backward(grad: Tensor, x: Tensor, *geometry: Any) -> list[Tensor]:
    return gradients(lambda t: aten.max_pool2d(t, *geometry), [x], grad)


_MPS_ONLY: dict[Any, Any] = {
    aten.linear_backward.default: _linear_backward,
    aten.max_pool2d_backward.default: _max_pool_backward,
}
