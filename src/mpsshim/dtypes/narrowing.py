"""The first policy: give MPS a dtype that it has in place of one that it lacks, and record that.

float64 becomes float32, complex128 becomes complex64, and the small floats are widened.
"""

from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes import notice
from mpsshim.dtypes.damage import cast_if_harmless, checked_cast, is_small
from mpsshim.dtypes.request import DOUBLES, Request, double_of
from mpsshim.patching.facts import NARROWED
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, operands, signatures
from mpsshim.pytorch.internals import plain_to
from mpsshim.pytorch.operands import CPU, MPS, Args, Kwargs
from mpsshim.recording import events

_MARK = "mpsshim_narrowed"  # on a storage, which views share and checkpoints save without it
_NARROW = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def stand_in(dtype: torch.dtype) -> torch.dtype:
    """The dtype that MPS is given instead. float16 holds every float8 but e8m0, all exponent."""
    if dtype in _NARROW:
        return _NARROW[dtype]
    return torch.float16 if dtype.itemsize == 1 and "e8m0" not in str(dtype) else torch.float32


def to_mps(t: Tensor, request: Request, **options: Any) -> Tensor:
    """`t.to("mps", request.dtype)` as a new tensor in the stand-in dtype.

    Casting and moving are separate steps, so that backward widens a gradient on the CPU.
    """
    is_batch = request.dtype is torch.float64 and not options  # the case that each step meets
    if is_batch and (cast := cast_if_harmless(t, torch.float32)) is not None:
        result = plain_to(cast, MPS)
        _count(request, "float64 became float32", t.nbytes, result.untyped_storage())
        return result
    instead = stand_in(request.dtype)
    if request.dtype.itemsize < instead.itemsize:  # keep the rounding that was asked for
        t = plain_to(plain_to(t, CPU), request.dtype)
    cast = checked_cast(t, instead, request.name)
    result = plain_to(cast, MPS, copy=cast is t, **options)
    record(request, result)
    return result


def call(function: Function, args: Args, kwargs: Kwargs, request: Request) -> Any:
    """Make a call whose `dtype` argument, given or implied, is one that MPS lacks."""
    asked, instead = request.dtype, stand_in(request.dtype)
    name = signatures.plain_name(operands.name_of(function))
    narrow_args = tuple(instead if arg is asked else arg for arg in args)
    is_positional = any(arg is asked for arg in args)
    narrow_kwargs = kwargs if is_positional else {**kwargs, "dtype": instead}
    if "full" in name:
        narrow_args, narrow_kwargs = _with_narrow_fill(narrow_args, narrow_kwargs, asked)
    result = function(*narrow_args, **narrow_kwargs)
    if asked is torch.float64 and _may_have_rounded_integers(name, args, result):
        on_cpu = operands.map_tensors(Tensor.cpu, args)
        exact = function(*on_cpu, **{key: v for key, v in kwargs.items() if key != "out"})
        result.copy_(checked_cast(exact, instead))
    for made in operands.tensors(result):
        record(request, made)
    return result


def promote(function: Function, args: Args, kwargs: Kwargs, request: Request) -> Any:
    """Make a call whose operands promote to float64, although none on MPS is float64.

    Either a float64 CPU scalar tensor meets 0-dim or integer MPS tensors, or integers and Python
    numbers take the default dtype, which is float64.
    """
    written = {id(t) for t in operands.targets(function, args, kwargs)}
    keeps_masks = operands.name_of(function).removeprefix("aten::") == "where"

    def is_promoted_integer(t: Tensor) -> bool:
        is_condition = keeps_masks and t.dtype is torch.bool
        return request.named and t.is_mps and not (operands.is_inexact(t) or is_condition)

    def narrowed(t: Tensor) -> Tensor:
        if id(t) not in written and t.dtype in DOUBLES and t.dim() == 0:
            return plain_to(checked_cast(t, stand_in(t.dtype)), MPS)
        if id(t) not in written and is_promoted_integer(t):
            return checked_cast(t, stand_in(torch.float64))
        return t

    has_integers = any(map(is_promoted_integer, operands.tensors((args, kwargs))))
    args, kwargs = operands.map_tensors(narrowed, (args, kwargs))
    if request.named and (keeps_masks or not has_integers):  # the Python numbers are the cause
        args = tuple(_as_tensor(a) if isinstance(a, (float, complex)) else a for a in args)
    result = function(*args, **kwargs)
    for t in operands.tensors(result):
        if t.dtype in _NARROW.values():
            record(request._replace(dtype=double_of(t.dtype)), t)
    return result


def record(request: Request, got: Tensor) -> None:
    """Count a tensor that has another dtype than was asked for."""
    what = f"{request.dtype} became {got.dtype}".replace("torch.", "")
    count = operands.stored_count(got)
    size = count * request.dtype.itemsize if type(count) is int else 0  # symbolic, while compiling
    _count(request, what, size, got.untyped_storage() if operands.has_values(got) else None)


def _count(request: Request, what: str, size: int, memory: torch.UntypedStorage | None) -> None:
    dtype, named, patch, name = request
    kind: events.Kind = "narrowed" if dtype in DOUBLES else "workaround"
    events.record(
        patch, kind, what, nbytes=size, origin="requested" if named else "data", name=name
    )
    if kind == "narrowed":
        if memory is not None:
            setattr(memory, _MARK, True)
        if named:
            notice.narrowed_by_name()
        if not NARROWED.holds:
            NARROWED.establish()


def was_narrowed(t: Tensor) -> bool:
    """Whether this tensor's memory was made by a narrowing."""
    return operands.has_values(t) and hasattr(t.untyped_storage(), _MARK)


def _may_have_rounded_integers(name: str, args: Args, result: object) -> bool:
    """Whether a sum or product of integers has left the range in which float32 is exact."""
    source = args[0] if args else None
    return (
        isinstance(source, Tensor)
        and isinstance(result, Tensor)
        and not (operands.is_inexact(source) or signatures.is_factory(name))
        and operands.has_values(result)
        and not internals.is_tracing()
        and result.numel() > 0
        and not is_small(result)
    )


def _as_tensor(number: complex) -> Tensor:
    dtype = torch.complex64 if isinstance(number, complex) else torch.float32
    return torch.full((), number, dtype=dtype, device=MPS)


def _with_narrow_fill(args: Args, kwargs: Kwargs, asked: torch.dtype) -> tuple[Args, Kwargs]:
    """Round the value of `full` and its kin here, where damage to it is seen."""

    def narrowed(value: Any) -> Any:
        if not isinstance(value, (int, float, complex)) or internals.is_tracing():
            return value
        return checked_cast(torch.tensor(value, dtype=asked, device=CPU), stand_in(asked)).item()

    if "fill_value" in kwargs:
        return args, {**kwargs, "fill_value": narrowed(kwargs["fill_value"])}
    return (*args[:-1], narrowed(args[-1])), kwargs
