"""Move or cast a tensor when MPS lacks the dtype on one side, and record it."""

import functools
import re
from typing import Any

import torch
from torch import Tensor

from ... import events, messages
from .damage import checked_cast
from .operands import CPU, MPS, nbytes

NARROW = {torch.float64: torch.float32, torch.complex128: torch.complex64}
WIDE = {narrow: wide for wide, narrow in NARROW.items()}

_REFUSAL = f"{messages.FLOAT64}|{messages.UNSUPPORTED_DTYPE}"
_to = torch._C.TensorBase.to


def is_refusal(error: BaseException) -> bool:
    """Whether this is MPS saying that it lacks a dtype."""
    return type(error) in (TypeError, RuntimeError) and bool(re.search(_REFUSAL, str(error)))


def widened(dtype: torch.dtype) -> torch.dtype:
    """float64 or complex128 for any floating or complex dtype; others as they are."""
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def record(
    patch: str, asked: torch.dtype, got: Tensor, origin: str, name: str | None = None
) -> None:
    """Count a tensor that has another dtype than was asked for."""
    kind, what = _description(asked, got.dtype)
    count = got.numel()
    size = count * asked.itemsize if type(count) is int else 0  # symbolic, while compiling
    events.record(patch, kind, what, nbytes=size, origin=origin, name=name)


@functools.cache
def _description(asked: torch.dtype, got: torch.dtype) -> tuple[str, str]:
    what = f"{asked} became {got}".replace("torch.", "")
    return "narrowed" if asked in NARROW else "workaround", what


def to_mps(
    t: Tensor,
    asked: torch.dtype,
    instead: torch.dtype,
    patch: str,
    name: str | None = None,
    origin: str | None = None,
    **options: Any,
) -> Tensor:
    """`t.to("mps", asked)` in the dtype that stands in for `asked`. The result is a new tensor.

    Casting and moving are separate steps, so that backward widens a gradient on the CPU.
    """
    origin = origin or ("data" if t.dtype is asked else "requested")
    if asked.itemsize < instead.itemsize:  # keep the rounding that was asked for
        t = _to(_to(t, CPU), asked)
    cast = checked_cast(t, instead, name)
    result = _to(cast, MPS, copy=cast is t, **options)
    record(patch, asked, result, origin, name)
    return result


def to_cpu(
    t: Tensor, dtype: torch.dtype, patch: str, name: str | None = None, **options: Any
) -> Tensor:
    """`t.to("cpu", dtype)`. A Mac casts on the GPU, and fails or writes nothing; so cast after."""
    result = _to(_to(t, CPU), dtype, **options)
    what = f"cast to {dtype} after the copy to the CPU".replace("torch.", "")
    events.record(patch, "workaround", what, nbytes=nbytes(result), name=name)
    return result


def move(t: Tensor, device: torch.device, patch: str, name: str | None = None) -> Tensor:
    """`t.to(device)`, narrowed if MPS needs that."""
    if device.type == "mps" and t.dtype in NARROW:
        return to_mps(t, t.dtype, NARROW[t.dtype], patch, name)
    return _to(t, device)


def parse_to(*args: Any, **kwargs: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The device, dtype and memory format in the arguments of `Tensor.to`."""
    kwargs.pop("copy", None)
    if len(args) > 2 and isinstance(args[-2], bool):
        args = args[:-1]
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype, {} if memory_format is None else {"memory_format": memory_format}
