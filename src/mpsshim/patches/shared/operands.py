"""Walk the tensors among a call's arguments, and tell which of them the call writes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

MPS = torch.device("mps", 0)
CPU = torch.device("cpu")
# Written although no schema says so.
SIDE_OUTPUTS = ("running_mean", "running_var", "noise")
_IN_PLACE_OPERATORS = {
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
} | {"__setitem__"}


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The same structure with each tensor replaced. Parts without tensors are not copied."""
    if isinstance(value, Tensor):
        return function(value)
    if next(tensors(value), None) is None:
        return value
    if isinstance(value, dict):
        copy = value.copy()
        copy.update({key: map_tensors(function, item) for key, item in value.items()})
        return copy
    items = [map_tensors(function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def nbytes(value: Any) -> int:
    """Zero for a tensor whose size is symbolic, as while compiling."""
    sizes = (t.numel() * t.element_size() for t in tensors(value))
    return sum(size for size in sizes if isinstance(size, int))


def is_real(t: Tensor) -> bool:
    """Whether it has values to look at: it is no fake, meta, sparse or batched tensor."""
    return (
        type(t).__torch_dispatch__ is Tensor.__torch_dispatch__
        and t.layout is torch.strided
        and not (t.is_meta or t.is_nested or torch._is_functional_tensor(t))
        and not torch._C._functorch.is_functorch_wrapped_tensor(t)
    )


def names_mps(value: object) -> bool:
    """Whether an argument is the MPS device, as a string or a `torch.device`."""
    return isinstance(value, (str, torch.device)) and str(value) in ("mps", "mps:0")


def name_of(function: Any) -> str:
    """`aten::lgamma` for any overload of an op, or a Python function's own name."""
    return function._schema.name if hasattr(function, "_schema") else function.__name__


def bind(op: Any, args: Args, kwargs: Kwargs) -> Kwargs:
    """An op's arguments by their names in its schema, defaults included."""
    names, defaults = _signature(op)
    return {**defaults, **dict(zip(names, args, strict=False)), **kwargs}


def outputs(function: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The `out=` tensors, which the call writes without reading."""
    if not hasattr(function, "_schema"):
        return list(tensors(kwargs.get("out")))
    return list(tensors([kwargs.get(a.name) for a in function._schema.arguments if a.is_out]))


def targets(function: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors that an op or a Python function writes, in place or as `out=`."""
    if hasattr(function, "_schema"):
        written = _written(function)
        bound = bind(function, args, kwargs) if written else {}
        return list(tensors([bound.get(name) for name in written]))
    name = function.__name__
    in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    first = (args or tuple(kwargs.values()))[:1]
    return [*tensors(first if in_place else ()), *outputs(function, args, kwargs)]


def write(target: Tensor, value: Tensor) -> Tensor:
    """Store a result in an in-place or `out=` tensor."""
    if target.shape != value.shape:
        target.resize_(value.shape)
    return target.copy_(value)


@functools.cache
def _signature(op: Any) -> tuple[list[str], Kwargs]:
    arguments = op._schema.arguments
    defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
    return [a.name for a in arguments], defaults


@functools.cache
def _written(op: Any) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
