"""Corners of torch's Python API that assume the CPU or CUDA.

Without it: "invalid type: 'torch.mps.FloatTensor'" (every release); `pin_memory()` fails (to 2.13,
https://github.com/pytorch/pytorch/issues/86060); a CPU generator is refused, as in a shuffling
DataLoader under a default device (https://github.com/pytorch/pytorch/issues/110820); and
`autocast("mps")` raises even when disabled (2.4).
"""

import re
from typing import Any

import torch
from torch import Tensor

from .. import environment, events, messages
from ..edits import Edits
from .shared import functions, operands, pinning, tensor_types, trips

_PATCH = "torch_api"


def apply(edits: Edits) -> None:
    edits.wrap(Tensor, "type", _type)
    pinning.install(edits)
    for owner, name in functions.taking("generator"):
        edits.wrap(owner, name, _any_generator)
    if environment.torch_is("<2.5"):
        edits.wrap(torch.autocast, "__init__", _autocast)


def probe() -> None:
    like = torch.zeros(1, device="mps")
    assert torch.tensor([1, 0], device="mps").type(like.type()).dtype is torch.float32
    order = torch.randperm(4, generator=torch.Generator(), device="mps")
    assert sorted(order.tolist()) == [0, 1, 2, 3]


def _type(type_: Any, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    kind = tensor_types.first_argument(args, kwargs)
    device, dtype = tensor_types.parse(kind) if isinstance(kind, str) else (None, None)
    if device != "mps":
        return type_(t, *args, **kwargs)
    events.record(_PATCH, "workaround", f"type({kind!r}) was read as to('mps', {dtype})")
    return t.to("mps", dtype)


def _any_generator(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Draw where the generator lives, so that its stream is the one that a CPU run would see."""
    if "generator" not in kwargs:
        return function(*args, **kwargs)
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if (
            not re.search(messages.GENERATOR, str(error))
            or kwargs["generator"].device.type != "cpu"
        ):
            raise
    name = function.__name__
    if name.endswith("_like") or next(operands.tensors((args, kwargs)), None) is None:
        kwargs["device"] = operands.CPU
    is_leaf = kwargs.pop("requires_grad", False)
    # The user chose this generator, so the trip is not one that MPSSHIM_STRICT=cpu forbids.
    result = trips.on_cpu(function, args, kwargs, _PATCH, "a CPU generator", asked=True)
    return result.requires_grad_() if is_leaf else result


def _autocast(init: Any, context: Any, /, device_type: str, *args: Any, **kwargs: Any) -> None:
    """torch 2.4 has no mixed precision on MPS: become a context that changes nothing."""
    if device_type != "mps":
        return init(context, device_type, *args, **kwargs)
    if args[1] if len(args) > 1 else kwargs.get("enabled", True):
        events.record(_PATCH, "workaround", "autocast('mps') ran in float32: torch 2.4 has none")
    return init(context, "cpu", enabled=torch.is_autocast_enabled("cpu"))
