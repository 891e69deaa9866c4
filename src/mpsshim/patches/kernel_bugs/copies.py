"""Copies between the CPU and MPS that read or write the wrong memory.

The wrappers in `dtypes/entry/methods.py` call this: a second wrapper on `Tensor.to` would double its cost.
"""

import dataclasses

import torch
from torch import Tensor

from mpsshim.dtypes.entry.methods import CopyMethod, WriteMethod, adjust_copies, adjust_downloads
from mpsshim.ops.workarounds import Workaround
from mpsshim.patches.kernel_bugs.remedies import GITHUB, record
from mpsshim.pytorch import arguments, operands
from mpsshim.pytorch.operands import Args, Kwargs

_NON_BLOCKING = Workaround(
    "non_blocking",
    "a non-blocking copy from the CPU reads freed memory",
    f"{GITHUB}/pull/181017",
    functions="Tensor.to Tensor.copy_",
    hook=lambda edits: adjust_copies(edits, _make_blocking),
    torch="<2.13",
)
_TO_OFFSET = Workaround(
    "download_to_offset",
    "a converting copy into a CPU view overwrites its source",
    f"{GITHUB}/issues/189563",
    functions="Tensor.copy_ Tensor.__setitem__",
    hook=lambda edits: adjust_downloads(edits, _download_first),
    torch="<2.14",
)
_STRIDED = dataclasses.replace(
    _TO_OFFSET,
    name="download_strides",
    fault="a copy between strided views writes the wrong CPU elements",
    link=f"{GITHUB}/issues/189961",
)
ROWS = (_NON_BLOCKING, _TO_OFFSET, _STRIDED)


def _make_blocking(
    method: CopyMethod, t: Tensor, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs]:
    """Clear an upload's `non_blocking`, the first bool in every signature of `to` and `copy_`."""
    flag = next((i for i, arg in enumerate(args) if isinstance(arg, bool)), None)
    asked = kwargs.get("non_blocking") if flag is None else args[flag]
    if not (asked and _is_upload(method, t, args, kwargs)):
        return args, kwargs
    record(method, _NON_BLOCKING.fault)
    if flag is None:
        return args, {**kwargs, "non_blocking": False}
    return (*args[:flag], False, *args[flag + 1 :]), kwargs


def _is_upload(method: CopyMethod, t: Tensor, args: Args, kwargs: Kwargs) -> bool:
    if method == "copy_":
        return t.is_mps and any(source.is_cpu for source in operands.tensors((args, kwargs)))
    asked = arguments.parse_to(args, kwargs)
    return t.is_cpu and asked is not None and operands.names_mps(asked.device)


def _download_first(method: WriteMethod, target: Tensor, source: Tensor) -> Tensor:
    """The source on the CPU, if a direct copy could go wrong. An index can select any view."""
    if any(t.layout is not torch.strided or t.is_nested for t in (target, source)):
        return source
    is_indexed = method == "__setitem__"
    if source.dtype is not target.dtype and (is_indexed or target.storage_offset()):
        record(method, _TO_OFFSET.fault)
    elif not source.is_contiguous() and (is_indexed or not target.is_contiguous()):
        record(method, _STRIDED.fault)
    else:
        return source
    return source.cpu()
