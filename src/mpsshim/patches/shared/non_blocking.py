"""Make copies from the CPU to MPS wait, since they may otherwise read memory that was freed.

The wrappers in `casts.py` call this: a second wrapper on `Tensor.to` would double its cost.
"""

from torch import Tensor

from ... import events
from . import conversion, operands
from .operands import Args, Kwargs

FAULT = "a non-blocking copy from the CPU reads freed memory"
PATCHES: list[str] = []  # those that ask for it


def made_safe(method: str, t: Tensor, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """`non_blocking` is the first argument of type bool in every signature of `to` and `copy_`."""
    flag = next((i for i, arg in enumerate(args) if isinstance(arg, bool)), None)
    asked = kwargs.get("non_blocking") if flag is None else args[flag]
    if not (PATCHES and asked and _is_upload(method, t, args, kwargs)):
        return args, kwargs
    events.record(PATCHES[0], "workaround", f"{method} worked around ({FAULT})")
    if flag is None:
        return args, {**kwargs, "non_blocking": False}
    return (*args[:flag], False, *args[flag + 1 :]), kwargs


def _is_upload(method: str, t: Tensor, args: Args, kwargs: Kwargs) -> bool:
    if method == "copy_":
        return t.is_mps and any(source.is_cpu for source in operands.tensors((args, kwargs)))
    try:
        device = conversion.parse_to(*args, **kwargs)[0]
    except (TypeError, RuntimeError):
        return False
    return t.is_cpu and device is not None and device.type == "mps"
