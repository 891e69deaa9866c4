"""The old way to name a dtype and a device together, as in `torch.cuda.FloatTensor`."""

from typing import Any

import torch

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


def parse(kind: object) -> tuple[str | None, torch.dtype | None]:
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


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("dtype")
