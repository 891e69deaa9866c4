"""Align what is no plain call on operands: lengths, seeds, optimizer state, NumPy and indexing."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mpsshim.base import mps_errors, versions
from mpsshim.patches.device_align.repair import PATCH, is_mixed, move
from mpsshim.patching import pause
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals, kernels, operands
from mpsshim.pytorch.backward_engine import Seeds, adjust_seeds
from mpsshim.pytorch.internals import OpOverload
from mpsshim.recording import events


def install(edits: Edits) -> None:
    internals.optional(
        edits, "private functions", lambda part: part.wrap(*internals.PACK_SEQUENCE, _pack)
    )
    internals.optional(edits, "backward passes", lambda part: adjust_seeds(part, _seeds_beside))
    internals.optional(edits, "Python kernels", _align_indexing)
    edits.wrap(Tensor, "numpy", _numpy)
    edits.on_undo(register_optimizer_step_pre_hook(_bring_state).remove)


def _pack(pack: Any, padded: Tensor, lengths: Tensor, /, *rest: Any) -> Any:
    """Move the lengths to the CPU, where they belong wherever the data is."""
    return pack(padded, lengths if lengths.is_cpu else move(lengths, operands.CPU), *rest)


def _seeds_beside(outputs: Sequence[Any], seeds: Seeds) -> Seeds:
    """Move each first gradient to its output, as in `grad(y, x, grad_outputs=torch.ones(n))`."""

    def beside(output: Any, seed: Any) -> Any:
        return move(seed, output.device) if is_mixed((output, seed)) else seed

    return tuple(map(beside, outputs, seeds)) if len(outputs) == len(seeds) else seeds


def _bring_state(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Move optimizer state to its parameter, where the fused and foreach forms check it in C++."""
    for group in optimizer.param_groups:
        if pause.is_on or not (group.get("fused") or group.get("foreach")):
            continue
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                may_stay = key == "step" and not group.get("fused")
                if isinstance(value, Tensor) and value.device != parameter.device and not may_stay:
                    state[key] = move(value, parameter.device)


def _numpy(numpy: Any, t: Tensor, /, **kwargs: Any) -> Any:
    try:
        return numpy(t, **kwargs)
    except TypeError as error:
        if t.is_meta or not re.search(mps_errors.NUMPY, str(error)):
            raise
    array = numpy(t.cpu(), **kwargs)
    what = f"a tensor on {t.device} was copied to the CPU for NumPy"
    events.record(
        PATCH,
        "moved",
        what,
        nbytes=array.nbytes,
        advice="call .cpu() first",
        message="wrong-device",
    )
    return array


def _align_indexing(edits: Edits) -> None:
    """Align indexing, by kernels: wrapping `__getitem__` would break `tensor([t, u])`."""
    if versions.mps_available() or torch.version.cuda:
        backend = "MPS" if versions.mps_available() else "CUDA"
        kernels.intercept(edits, "aten::index.Tensor", _index, backend=backend)
        kernels.intercept(edits, "aten::_index_put_impl_", _index_put, backend=backend)


def _index(op: OpOverload, native: Any, t: Tensor, indices: list[Tensor | None]) -> Any:
    """Move the indices to the table, which may be a whole data set, and bring the result back."""
    far = [i for i in operands.tensors(indices) if not i.is_cpu and i.device != t.device]
    if not far:
        return native(t, indices)
    result = op(t, [None if i is None else i.to(t.device) for i in indices])
    return move(t, far[0].device, result) if t.is_cpu else result


def _index_put(
    op: OpOverload, native: Any, t: Tensor, indices: Any, values: Tensor, *rest: Any
) -> Any:
    """Move the indices and values to the table; this is the backward of `_index`."""
    if all(i.is_cpu or i.device == t.device for i in operands.tensors(indices)):
        return native(t, indices, values, *rest)
    near = [None if i is None else i.to(t.device) for i in indices]
    return op(t, near, values.to(t.device).to(t.dtype), *rest)
