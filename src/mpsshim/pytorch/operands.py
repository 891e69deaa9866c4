"""Walk the tensors among a call's arguments, and tell which of them the call writes."""

import copy
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals
from mpsshim.pytorch.internals import OpOverload, schema_of

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Parameter = tuple[int, str]  # a position and a name

MPS = torch.device("mps", 0)
CPU = torch.device("cpu")
_SPARSE_LAYOUTS = frozenset(
    getattr(torch, f"sparse_{n}") for n in ("coo", "csr", "csc", "bsr", "bsc")
)
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
# Written although no schema says so.
_SIDE_OUTPUTS = ("running_mean", "running_var", "noise")
_IN_PLACE_OPERATORS = {
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
} | {"__setitem__"}


def tensors(value: Any) -> Iterator[Tensor]:
    """Every tensor in nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, Tensor):
                yield item
            elif isinstance(item, (tuple, list, dict)):
                yield from tensors(item)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The same structure with each tensor replaced. Parts in which nothing changes are not copied."""
    if isinstance(value, Tensor):
        return function(value)
    if not isinstance(value, (tuple, list, dict)):
        return value
    old = value.values() if isinstance(value, dict) else value
    new = [map_tensors(function, item) for item in old]
    if all(a is b for a, b in zip(new, old, strict=True)):
        return value
    return rebuilt(value, new)


def map_results(convert: Callable[[Tensor], Any], value: Any) -> Any:
    """Convert the tensors in tuples, lists and dicts, and in any class that torch's pytree knows."""
    if isinstance(value, (tuple, list, dict)):
        old = list(value.values() if isinstance(value, dict) else value)
        new = [map_results(convert, item) for item in old]
        return value if all(map(operator.is_, old, new)) else rebuilt(value, new)
    if (node := internals.pytree_nodes.get(type(value))) is not None:
        old, context = node.flatten_fn(value)
        return node.unflatten_fn(map_results(convert, list(old)), context)
    return convert(value) if isinstance(value, Tensor) else value


def rebuilt(container: Any, items: list[Any]) -> Any:
    """A tuple, list or dict of the same class, with other items or values."""
    kind = type(container)
    if kind is tuple or kind is list:
        return kind(items)
    if (node := internals.pytree_nodes.get(kind)) is not None:
        return node.unflatten_fn(items, node.flatten_fn(container)[1])
    if isinstance(container, tuple):  # a subclass's own constructor may take any arguments
        made: Any = tuple.__new__(kind, items)
        getattr(made, "__dict__", {}).update(getattr(container, "__dict__", {}))
        return made
    made = copy.copy(container)
    if getattr(container, "__dict__", None) is container:  # its keys are its attributes
        made.__dict__ = made
    keys = container if isinstance(container, dict) else range(len(container))
    for key, item in zip(keys, items, strict=True):
        made[key] = item
    return made


def nbytes(value: Any) -> int:
    """The size of the tensors in a value. One whose size is symbolic, as while compiling, has none."""
    sizes = (stored_count(t) * t.element_size() for t in tensors(value))
    return sum(size for size in sizes if isinstance(size, int))


def stored_count(t: Tensor) -> int:
    """How many values a tensor holds in memory, which for a sparse one are those that are not zero."""
    return (stored_values(t) if t.layout in _SPARSE_LAYOUTS else t).numel()


def stored_values(t: Tensor) -> Tensor:
    """The values in a sparse tensor's memory, with no history."""
    with internals.without_torch_function():
        return t.detach()._values() if t.is_sparse else t.detach().values()


def memory_of(t: Tensor) -> torch.UntypedStorage | None:
    """The storage of a tensor's values, whatever its layout; None if it has none to look at."""
    if internals.hides_values(t):
        return None
    values = t if t.layout is torch.strided and not t.is_nested else stored_values(t)
    return internals.TensorBase.untyped_storage(values) if has_values(values) else None


def has_values(t: Tensor) -> bool:
    """Whether its values can be looked at: it is no fake, meta, sparse, batched or zero tensor."""
    return (
        type(t).__torch_dispatch__ is Tensor.__torch_dispatch__
        and t.layout is torch.strided
        and not (t.is_meta or t.is_nested or internals.hides_values(t))
        and not internals.is_zero_tensor(t)
    )


def is_inexact(t: Tensor) -> bool:
    return t.is_floating_point() or t.is_complex()


def share_memory(a: Tensor, b: Tensor) -> bool:
    return has_values(a) and has_values(b) and a.untyped_storage() is b.untyped_storage()


def names_mps(value: object) -> bool:
    """Whether an argument is the MPS device, as a string or a `torch.device`."""
    return isinstance(value, (str, torch.device)) and str(value) in ("mps", "mps:0")


def for_cpu(argument: Any) -> Any:
    """The CPU's counterpart of a device or a generator; any other argument as it is.

    An MPS generator seeds its counterpart, so that draws stay reproducible.
    """
    if isinstance(argument, torch.Generator) and argument.device.type == "mps":
        seed = torch.randint(2**31 - 1, (), generator=argument, device=MPS)  # MPS may draw in int32
        return torch.Generator("cpu").manual_seed(int(seed))
    return CPU if names_mps(argument) else argument


def name_of(function: Function) -> str:
    """`aten::lgamma` for any overload of an op, or a Python function's own name."""
    if isinstance(function, OpOverload):
        return schema_of(function).name
    return getattr(function, "__name__", type(function).__name__)


def bind(op: OpOverload, args: Args, kwargs: Kwargs) -> Kwargs:
    """An op's arguments by their names in its schema, defaults included."""
    names, defaults = _signature(op)
    named = defaults.copy()
    named.update(zip(names, args, strict=False), **kwargs)
    return named


def with_numbers_as_tensors(op: OpOverload, args: Args) -> Args:
    """Turn numbers back into tensors where the schema has one: a dispatch mode gets them unwrapped."""
    return tuple(
        torch.tensor(value, dtype=_NUMBERS[type(value)], device=CPU)
        if type(value) in _NUMBERS and isinstance(argument.type, torch.TensorType)
        else value
        for value, argument in zip(args, schema_of(op).arguments, strict=False)
    )


def outputs(function: Function, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The `out=` tensors, which the call writes without reading."""
    if not isinstance(function, OpOverload):
        return list(tensors(kwargs.get("out")))
    return list(tensors([kwargs.get(a.name) for a in schema_of(function).arguments if a.is_out]))


def targets(function: Function, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors that an op or a Python function writes, in place or as `out=`."""
    if isinstance(function, OpOverload):
        return _given(_written_by_op(function), args, kwargs)
    written = _written_by_name(name_of(function))
    if not written and not kwargs:
        return []
    if not args and written:  # the target is the first keyword, under its name in Python
        args = tuple(kwargs.values())[:1]
    found = _given(written or (((0, "input"),) if kwargs.get("inplace") else ()), args, kwargs)
    return [*found, *outputs(function, args, kwargs)]


def side_outputs(function: Function, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The running statistics and noise that a call writes without being an in-place op."""
    name = name_of(function)
    if ("_norm" not in name and "noise" not in name) or "backward" in name:
        return []
    if isinstance(function, OpOverload):
        names = _signature(function)[0]
    elif type(function) is types.FunctionType:
        names = list(function.__code__.co_varnames[: function.__code__.co_argcount])
    else:
        names = [a.name for schema in _schemas(name)[:1] for a in schema.arguments]
    return _given(tuple(p for p in enumerate(names) if p[1] in _SIDE_OUTPUTS), args, kwargs)


def write(target: Tensor, value: Tensor) -> Tensor:
    """Store a result in an in-place or `out=` tensor."""
    if target.is_sparse and target.is_mps:  # `copy_` resizes it
        return target.copy_(value.to(target.device))
    if target.shape != value.shape:
        target.resize_(value.shape)
    return target.copy_(value)


def _given(parameters: tuple[Parameter, ...], args: Args, kwargs: Kwargs) -> list[Tensor]:
    return list(tensors([args[i] if i < len(args) else kwargs.get(n) for i, n in parameters]))


@functools.cache
def _signature(op: OpOverload) -> tuple[list[str], Kwargs]:
    arguments = schema_of(op).arguments
    defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
    return [a.name for a in arguments], defaults


@functools.cache
def _written_by_op(op: OpOverload) -> tuple[Parameter, ...]:
    return _written(schema_of(op))


@functools.cache
def _written_by_name(name: str) -> tuple[Parameter, ...]:
    """An in-place function writes its first argument, and any others that its op's schema marks."""
    if name not in _IN_PLACE_OPERATORS and (not name.endswith("_") or name.endswith("__")):
        return ()
    others = (p for schema in _schemas(name)[:1] for p in _written(schema) if p[0] > 0)
    return ((0, "self"), *others)


def _written(schema: "internals.FunctionSchema") -> tuple[Parameter, ...]:
    arguments = enumerate(schema.arguments)
    return tuple((i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write)


@functools.cache
def _schemas(name: str) -> "list[internals.FunctionSchema]":
    return list(internals.schemas_of(f"aten::{name}"))
