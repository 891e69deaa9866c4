"""Where MPS has COO tensors, run the ops that it lacks for them on the CPU."""

from typing import Any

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
            kernels.intercept(edits, name, _on_cpu, backend="SparseMPS")


def _on_cpu(op: OpOverload, native: kernels.Native, /, *args: Any, **kwargs: Any) -> Any:
    return cpu_fallback.on_cpu(op, args, kwargs, PATCH, "no MPS kernel for sparse tensors")
