"""Corners of torch's Python API that assume the CPU or CUDA.

Without it: "invalid type: 'torch.mps.FloatTensor'" (every release); `pin_memory()` fails (to 2.13,
https://github.com/pytorch/pytorch/issues/86060); a CPU generator is refused, as in a shuffling
DataLoader under a default device (https://github.com/pytorch/pytorch/issues/110820); and
`autocast("mps")` raises even when disabled (2.4).
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpsshim.base import mps_errors
from mpsshim.dtypes.entry import tensor_type
from mpsshim.ops import cpu_fallback, pinning
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use, operands, quirks, schemas
from mpsshim.recording import events

_PATCH = "torch_api"


def apply(edits: Edits) -> None:
    tensor_type.convert_types_of(edits, "mps", _to_mps_type)
    pinning.install(edits)
    later = first_use.deferred(edits)
    for owner, name in schemas.taking("generator"):
        later.wrap(owner, name, _any_generator)
    if not quirks.autocast_supports_mps():
        edits.wrap(torch.autocast, "__init__", _autocast)


def probe() -> None:
    like = torch.zeros(1, device="mps")
    assert torch.tensor([1, 0], device="mps").type(like.type()).dtype is torch.float32
    order = torch.randperm(4, generator=torch.Generator(), device="mps")
    assert sorted(order.tolist()) == [0, 1, 2, 3]


def _to_mps_type(t: Tensor, dtype: torch.dtype) -> Tensor:
    events.record(_PATCH, "workaround", f"type() of an MPS type was read as to('mps', {dtype})")
    return t.to("mps", dtype)


def _any_generator(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Draw on the CPU when given a CPU generator, so that the values are those of a CPU run."""
    if "generator" not in kwargs:
        return function(*args, **kwargs)
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if (
            not re.search(mps_errors.GENERATOR, str(error))
            or kwargs["generator"].device.type != "cpu"
        ):
            raise
    name = function.__name__
    if name.endswith("_like") or next(operands.tensors((args, kwargs)), None) is None:
        kwargs["device"] = operands.CPU
    is_leaf = kwargs.pop("requires_grad", False)
    # The user chose this generator, so this CPU fallback is not one that MPSSHIM_STRICT=cpu forbids.
    result = cpu_fallback.on_cpu(function, args, kwargs, _PATCH, "a CPU generator", asked=True)
    return result.requires_grad_() if is_leaf else result


def _autocast(
    init: Callable[..., None], context: Any, /, device_type: str, *args: Any, **kwargs: Any
) -> None:
    """Make `autocast("mps")` change nothing: torch 2.4 has no mixed precision on MPS."""
    if device_type != "mps":
        return init(context, device_type, *args, **kwargs)
    if args[1] if len(args) > 1 else kwargs.get("enabled", True):
        events.record(_PATCH, "workaround", "autocast('mps') ran in float32: torch 2.4 has none")
    return init(context, "cpu", enabled=torch.is_autocast_enabled("cpu"))
