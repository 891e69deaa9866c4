"""Make copies from the CPU to MPS wait, since they may otherwise read memory that was freed.

The wrappers in `dtypes/entry/methods.py` call this: a second wrapper on `Tensor.to` would double its cost.
"""

from torch import Tensor

from mpsshim.dtypes.entry.methods import CopyMethod, adjust_copies
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import arguments, operands
from mpsshim.pytorch.operands import Args, Kwargs
from mpsshim.recording import events

FAULT = "a non-blocking copy from the CPU reads freed memory"


def install(edits: Edits) -> None:
    adjust_copies(edits, make_blocking)


def make_blocking(method: CopyMethod, t: Tensor, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Clear an upload's `non_blocking`, the first bool in every signature of `to` and `copy_`."""
    flag = next((i for i, arg in enumerate(args) if isinstance(arg, bool)), None)
    asked = kwargs.get("non_blocking") if flag is None else args[flag]
    if not (asked and _is_upload(method, t, args, kwargs)):
        return args, kwargs
    events.record("kernel_bugs", "workaround", f"{method} worked around ({FAULT})")
    if flag is None:
        return args, {**kwargs, "non_blocking": False}
    return (*args[:flag], False, *args[flag + 1 :]), kwargs


def _is_upload(method: CopyMethod, t: Tensor, args: Args, kwargs: Kwargs) -> bool:
    if method == "copy_":
        return t.is_mps and any(source.is_cpu for source in operands.tensors((args, kwargs)))
    asked = arguments.parse_to(args, kwargs)
    return t.is_cpu and asked is not None and operands.names_mps(asked.device)
