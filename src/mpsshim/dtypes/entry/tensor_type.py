"""The one wrapper on `Tensor.type`, whose argument can name a dtype and a device together."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from mpsshim.dtypes import policy, scalars
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.patching.shared_edits import shared
from mpsshim.pytorch import arguments
from mpsshim.pytorch.operands import CPU

Converter = Callable[[Tensor, torch.dtype], Tensor]

_converters: dict[str | None, Converter] = {}


@shared
def install(edits: Edits) -> None:
    edits.wrap(Tensor, "type", _type)  # not deferred: a type can name MPS


def convert_types_of(edits: Edits, device_type: str, converter: Converter) -> None:
    """Let a patch handle the types of one device, such as `torch.cuda.FloatTensor`."""
    install(edits)
    edits.put(_converters, device_type, converter)


def _type(type_: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    device, dtype = arguments.parse_type(args[0] if args else kwargs.get("dtype"))
    if dtype is None:
        return type_(t, *args, **kwargs)
    if converter := _converters.get(device):
        return converter(t, dtype)
    if device in (None, "cpu") and not has_torch_function_unary(t) and t.is_mps:
        result = policy.convert(t, CPU if device else None, dtype)
        if result is not None:
            return result
    return scalars.noted(type_(t, *args, **kwargs))
