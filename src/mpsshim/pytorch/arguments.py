"""Read the arguments of `Tensor.to` and `Tensor.type`."""

from typing import Any, NamedTuple

import torch

from mpsshim.pytorch import internals
from mpsshim.pytorch.operands import Args, Kwargs

# The old way to name a dtype and a device together, as in `torch.cuda.FloatTensor`.
DTYPES = {
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
    "HalfTensor": torch.float16,
    "BFloat16Tensor": torch.bfloat16,
    "LongTensor": torch.int64,
    "IntTensor": torch.int32,
    "ShortTensor": torch.int16,
    "CharTensor": torch.int8,
    "ByteTensor": torch.uint8,
    "BoolTensor": torch.bool,
    "ComplexFloatTensor": torch.complex64,
    "ComplexDoubleTensor": torch.complex128,
}


class Conversion(NamedTuple):
    """What a call of `to` asks for; None for what it leaves as it is."""

    device: torch.device | None
    dtype: torch.dtype | None
    named: bool  # whether the dtype was spelled out, rather than taken from a tensor
    copy: bool
    options: dict[str, Any]  # the memory format, if one was given


def parse_to(args: Args, kwargs: Kwargs) -> Conversion | None:
    """The meaning of the arguments of `Tensor.to`; None if torch would refuse them."""
    options = {key: value for key, value in kwargs.items() if key != "copy"}
    copy = kwargs.get("copy", False)
    if len(args) > 2 and isinstance(args[-2], bool):  # `non_blocking`, then `copy`
        args, copy = args[:-1], args[-1]
    try:
        device, dtype, _, memory_format = internals.parse_to(*args, **options)
    except (TypeError, RuntimeError):
        return None
    like_a_tensor = any(isinstance(value, torch.Tensor) for value in (*args, *options.values()))
    layout = {} if memory_format is None else {"memory_format": memory_format}
    return Conversion(device, dtype, dtype is not None and not like_a_tensor, copy, layout)


def parse_type(kind: object) -> tuple[str | None, torch.dtype | None]:
    """The device type and dtype that an argument of `Tensor.type` names; None for what it omits."""
    if isinstance(kind, torch.dtype):
        return None, kind
    if kind is torch.Tensor:
        return "cpu", torch.get_default_dtype()
    if isinstance(kind, type):
        kind = f"{kind.__module__}.{kind.__name__.rpartition('.')[2]}"
    if isinstance(kind, str):
        package, _, name = kind.rpartition(".")
        if name in DTYPES and package in ("torch", "torch.mps", "torch.cuda"):
            return package.partition(".")[2] or "cpu", DTYPES[name]
    return None, None
