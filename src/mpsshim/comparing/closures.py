"""Lend a function copies of the tensors, modules and optimizers that it holds or names.

In a notebook these were made by earlier cells. Each run must start from the same values, a reference
must find them on the CPU, and the user must get them back as they were.
"""

import contextlib
import copy
import gc
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpsshim.dtypes.hosted.tensor import Hosted
from mpsshim.pytorch import internals, operands, subclasses
from mpsshim.pytorch.operands import CPU
from mpsshim.recording import callsites

_NOT_ENTERED = (
    str,
    int,
    float,
    type,
    types.ModuleType,
    types.CodeType,
    types.FrameType,
    types.BuiltinFunctionType,
)
_WITH_STATE = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_DEEPEST = 24
_LARGEST_COPY = 2**28  # bytes; a larger CPU tensor is taken for data that is only read


@contextlib.contextmanager
def lent(function: object, on_gpu: bool) -> Iterator[None]:
    memories: dict[int, tuple[torch.UntypedStorage, Tensor]] = {}
    with contextlib.ExitStack() as stack:
        for value in _reachable(function):
            if issubclass(kind := type(value), Tensor):
                stack.enter_context(_lent_tensor(value, on_gpu, memories))
            elif issubclass(kind, _WITH_STATE):
                stack.callback(
                    object.__setattr__, value, "__class__", kind
                )  # a lazy module's changes
                _keep_attributes(stack, vars(value))
                for table in (*getattr(value, "param_groups", ()), *_states(value)):
                    _keep_attributes(stack, table)
            elif kind is types.FunctionType and callsites.is_users(value.__code__.co_filename):
                _keep_bindings(stack, value)
            elif kind is torch.Generator or kind is np.random.RandomState:
                stack.callback(value.set_state, value.get_state())
            elif kind is np.random.Generator:
                stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        yield


def _states(value: object) -> list[dict[str, Any]]:
    return list(value.state.values()) if isinstance(value, torch.optim.Optimizer) else []


def _keep_attributes(stack: contextlib.ExitStack, table: dict[Any, Any]) -> None:
    """Have a table, and the tables directly in it, put back as they are now."""
    for each in (table, *(value for value in table.values() if isinstance(value, dict))):
        stack.callback(each.update, copy.copy(each))
        stack.callback(each.clear)
    for items in (value for value in table.values() if type(value) is list):
        stack.callback(items.__setitem__, slice(None), list(items))


def _keep_bindings(stack: contextlib.ExitStack, function: types.FunctionType) -> None:
    """Have the names that hold torch's objects put back, should the function assign to them."""
    for name in _names_in(function.__code__):
        if issubclass(type(value := function.__globals__.get(name)), (Tensor, *_WITH_STATE)):
            stack.callback(function.__globals__.__setitem__, name, value)
    for cell in function.__closure__ or ():
        for value in gc.get_referents(cell):  # none, if it is empty
            if issubclass(type(value), (Tensor, *_WITH_STATE)):
                stack.callback(setattr, cell, "cell_contents", value)


@contextlib.contextmanager
def _lent_tensor(t: Tensor, on_gpu: bool, memories: dict[int, Any]) -> Iterator[None]:
    """Point a tensor at a copy of its memory, which tensors that share memory share too."""
    kind = type(t)
    with internals.without_torch_function():
        data, gradient = subclasses.DATA.__get__(t), t.grad if t.is_leaf else None
        needs_gradient = t.requires_grad
        is_copied = operands.has_values(t) and not (t.is_cpu and t.nbytes > _LARGEST_COPY)
        if is_copied:
            subclasses.DATA.__set__(t, _copy_of(data, on_gpu, memories))
            if gradient is not None:
                t.grad = internals.plain_to(gradient.detach(), t.device, copy=True)
        if isinstance(t, Hosted) and not on_gpu:
            t.__class__ = t.plain_class  # type: ignore[assignment]
    try:
        yield
    finally:
        with internals.without_torch_function():
            t.__class__ = kind
            if is_copied:
                subclasses.DATA.__set__(t, data)
                if t.is_leaf:
                    t.grad, t.requires_grad = gradient, needs_gradient


def _copy_of(t: Tensor, on_gpu: bool, memories: dict[int, Any]) -> Tensor:
    storage, device = t.untyped_storage(), t.device if on_gpu else CPU
    if t.is_quantized or t.is_conj() or t.is_neg():
        return internals.plain_to(t, device, copy=True)
    if id(storage) not in memories:
        whole = t.new_empty(0, dtype=torch.uint8).set_(storage)
        memories[id(storage)] = storage, internals.plain_to(whole, device, copy=True)
    copied = memories[id(storage)][1]
    empty: Tensor = copied.new_empty(0, dtype=t.dtype)
    return empty.set_(copied.untyped_storage(), t.storage_offset(), t.shape, t.stride())


def _reachable(function: object) -> list[Any]:
    found: dict[int, Any] = {}
    level = [function]
    for _ in range(_DEEPEST):
        new = {
            id(v): v for v in level if id(v) not in found and not issubclass(type(v), _NOT_ENTERED)
        }
        found |= new
        level = [part for value in new.values() for part in _parts(value)]
    return list(found.values())


def _parts(value: Any) -> list[Any]:
    """What an object refers to. For a function, that is only the globals that its code names."""
    if type(value) is not types.FunctionType:
        parts = gc.get_referents(value)
        methods = getattr(type(value), "__dict__", {}).values()
        return [*parts, *(m for m in methods if type(m) is types.FunctionType)]
    is_users = callsites.is_users(value.__code__.co_filename)
    names = _names_in(value.__code__) if is_users else ()
    held = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    return [*held, *(value.__globals__.get(name) for name in names)]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
