"""Where MPS has COO tensors, run the ops that it lacks for them on the CPU."""

from typing import Any

import torch

from mpsshim.ops import cpu_fallback
from mpsshim.patches.sparse.entries import PATCH
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals, kernels
from mpsshim.pytorch.internals import OpOverload

# Pinning is for CPU tensors, and `entries.py` makes the layouts that no kernel can return on MPS.
_NOT_COVERED = ("aten::_pin_memory", "aten::is_pinned", "aten::_to_sparse_")


def cover_missing_ops(edits: Edits) -> None:
    registered = internals.ops_with_kernel
    for name in sorted(set(registered("SparseCPU")).difference(registered("SparseMPS"))):
        if name.startswith("aten::") and not name.startswith(_NOT_COVERED):
            handler = _copy if name == "aten::copy_" else _on_cpu
            kernels.intercept(edits, name, handler, backend="SparseMPS")


def _copy(op: OpOverload, native: kernels.Native, /, *args: Any, **kwargs: Any) -> Any:
    """Supply `copy_`, which torch 2.9 lacks. It cannot fall back, since a fallback calls it."""
    target, source = args[:2]
    if target.is_sparse and source.is_sparse:
        return torch.ops.aten.copy_sparse_to_sparse_(target, source.to(target.device))
    return _on_cpu(op, native, *args, **kwargs)


def _on_cpu(op: OpOverload, native: kernels.Native, /, *args: Any, **kwargs: Any) -> Any:
    return cpu_fallback.on_cpu(op, args, kwargs, PATCH, "no MPS kernel for sparse tensors")
