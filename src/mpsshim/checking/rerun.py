"""Run a case again, on the CPU or on scratch memory of the device, unseen by the program."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpsshim.checking import answers
from mpsshim.checking.case import Case, Operand
from mpsshim.dtypes.request import double_of
from mpsshim.ops import cpu_forms
from mpsshim.pytorch import operands
from mpsshim.pytorch.operands import CPU
from mpsshim.recording import events

_thread = threading.local()


def show_unless_rerunning(show: Any, /, message: Any) -> None:
    """Drop a rerun's warnings as they are shown, since the filters are shared by all threads."""
    if not getattr(_thread, "is_rerunning", False):
        show(message)


def quietly(call: Callable[[], Any]) -> Any:
    """Make a call whose warnings and events are dropped.

    A kernel's warnings wait until the enclosing tensor method returns. That would be the user's
    own call, so this one is made from within `Tensor.apply_`.
    """
    results = []

    def once(value: float) -> float:
        results.append(call())
        return value

    _thread.is_rerunning = True
    try:
        with events.muted():
            torch.zeros((), dtype=torch.float32, device=CPU).apply_(once)
    finally:
        _thread.is_rerunning = False
    return results[0]


def on_cpu(case: Case) -> list[Tensor]:
    """The CPU's answer. It raises what the CPU does."""
    return _answer(case, lambda operand: operand.memory.clone(), lambda dtype: dtype)


def in_float64(case: Case, noise: float = 0, seed: int = 0) -> list[Tensor] | None:
    """The answer in float64, from inputs with this relative noise; None if the CPU has none."""
    generator = torch.Generator(CPU).manual_seed(seed)

    def copy(operand: Operand) -> Tensor:
        memory = operand.memory.to(double_of(operand.memory.dtype), copy=True)
        if noise and operands.is_inexact(memory):
            draw = torch.rand(memory.shape, generator=generator, dtype=torch.float64, device=CPU)
            memory *= 1 + noise * (2 * draw - 1)
        return memory

    try:
        return _answer(case, copy, double_of)
    except Exception:
        return None


def _answer(
    case: Case, copy: Callable[[Operand], Tensor], retype: Callable[[torch.dtype], torch.dtype]
) -> list[Tensor]:
    def adapt(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return retype(value)
        return CPU if isinstance(value, torch.device) else value

    args, kwargs, _ = case.arguments(copy)
    args, kwargs = tuple(map(adapt, args)), {k: adapt(v) for k, v in kwargs.items()}
    result = quietly(lambda: cpu_forms.of(case.op)(*args, **kwargs))
    return answers.of(case, args, kwargs, result)
