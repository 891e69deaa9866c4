"""Operands on different devices are brought together. Opt-in: it changes what a program means.

Without it: "Expected all tensors to be on the same device", or one of MPS's other wordings.
Reported in https://github.com/huggingface/sentence-transformers/issues/2800.

It uses wrappers rather than a `TorchFunctionMode`, which reaches one thread and costs more.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import has_torch_function

from mpsshim.base import mps_errors, versions
from mpsshim.dtypes import policy
from mpsshim.dtypes.request import DOUBLES
from mpsshim.patches.device_align import copies
from mpsshim.patches.device_align.repair import (
    PATCH,
    aligned,
    has_cpu_operand_beside_mps,
    is_mixed,
    place,
)
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import backward_engine, internals, kernels, mapping, operands, schemas
from mpsshim.pytorch.backward_engine import Seeds
from mpsshim.pytorch.internals import NATIVE_FUNCTIONS, OpOverload
from mpsshim.recording import events

_MIXED = re.compile(mps_errors.MIXED_DEVICES)
_SEVERAL_TENSORS = r"Tensor(\([^)]*\))?\??\[\]|Tensor\b.*, Tensor\b(?!\(.!\) out$)"
# Mixing devices is their purpose, or they read only their second tensor's shape.
_NEVER_ALIGNED = {
    "copy_",
    "to",
    "type_as",
    "set_",
    "is_set_to",
    "view_as",
    "expand_as",
    "reshape_as",
}
# They take some operands on the CPU, or read no values, and refuse a wrong mixture without a crash.
_MAY_MIX_DEVICES = {
    *("__setitem__", "index_put", "index_put_", "ctc_loss", "tensor_split", "broadcast_tensors"),
    *("atleast_1d", "atleast_2d", "atleast_3d", "is_same_size", "result_type", "resize_as_"),
}
# What torch's own Python code calls by a private name.
_ON_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
_PRIVATE = (*_ON_LISTS, "_pad_", "_weight_norm")
_RECURRENT = [
    f"{kind}{cell}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")
]


def apply(edits: Edits) -> None:
    policy.prepare(edits)
    names = schemas.op_names(_SEVERAL_TENSORS) - _NEVER_ALIGNED
    names = frozenset(n for n in names if not n.startswith("_") or n.startswith(_PRIVATE))
    operators = [(Tensor, name) for name in (*schemas.OPERATORS, "__setitem__")]
    private = [(NATIVE_FUNCTIONS, name) for name in _RECURRENT]
    for owner, name in (*schemas.named(names, internal=True), *operators, *private):
        if name.startswith(_ON_LISTS):
            edits.wrap(owner, name, _align_each_row)
        elif name in _MAY_MIX_DEVICES:
            edits.wrap(owner, name, _retry_on_device_error)
        else:
            edits.wrap(owner, name, _align_before_call)
    edits.wrap(torch, "block_diag", _align_before_call)  # we can wrap no name of its op
    internals.optional(edits, "private functions", _align_packing)
    internals.optional(edits, "backward passes", _align_seeds)
    edits.wrap(Tensor, "numpy", _numpy)
    internals.optional(edits, "Python kernels", _align_indexing)
    edits.on_undo(register_optimizer_step_pre_hook(_bring_state).remove)
    edits.on_undo(copies.clear)


def probe() -> None:
    on_cpu = torch.nn.Linear(2, 1)
    result = on_cpu(torch.ones(1, 2, device="mps"))
    torch.testing.assert_close(result.cpu(), on_cpu(torch.ones(1, 2)))


def _align_before_call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Look before calling: MPS has no common device check, and some kernels crash on a CPU tensor."""
    if _may_be_mixed(args, kwargs) and has_cpu_operand_beside_mps(function, args, kwargs):
        return aligned(function, args, kwargs)
    return _retry_on_device_error(function, *args, **kwargs)


def _may_be_mixed(args: operands.Args, kwargs: operands.Kwargs) -> bool:
    """A quick look, which most calls pass. One with a handler is seen again when that makes it."""
    values = (*args, *kwargs.values()) if kwargs else args
    if has_torch_function(values):
        return False
    on_cpu = None
    for value in values:
        if isinstance(value, Tensor):
            if on_cpu is None:
                on_cpu = value.is_cpu
            elif value.is_cpu is not on_cpu:
                return True
        elif isinstance(value, (list, tuple)):
            return True
    return False


def _retry_on_device_error(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call, and align the operands if it is refused. This serves CUDA, and 0-dim CPU tensors."""
    try:
        result = function(*args, **kwargs)
    except (RuntimeError, TypeError) as error:
        if not (_MIXED.search(str(error)) or policy.is_refusal(error)):
            raise
        result = _repaired(function, args, kwargs)
        if result is NotImplemented:
            raise
    if result is NotImplemented and isinstance(args[-1], Tensor):  # an operator's TypeError
        return _repaired(function, args, kwargs)
    return result


def _align_each_row(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Align an op on lists, which may write some tensors before they refuse another."""
    columns = [arg for arg in args if isinstance(arg, (list, tuple)) and arg]
    if len(columns) < 2:
        return function(*args, **kwargs)
    if not any(is_mixed(row) for row in zip(*columns, strict=False)):
        return function(*args, **kwargs)

    def call_row(row: operands.Args) -> Any:
        return aligned(function, row, kwargs) if is_mixed(row) else function(*row, **kwargs)

    return mapping.call_by_rows(function, args, call_row)


def _repaired(function: Function, args: operands.Args, kwargs: operands.Kwargs) -> Any:
    found = list(operands.tensors((args, kwargs)))
    if not is_mixed(found, scalars=True):
        return NotImplemented
    off_device = [t for t in found if not t.is_mps]
    written = {id(t) for t in operands.targets(function, args, kwargs)}
    if all(t.dim() == 0 and t.dtype in DOUBLES and id(t) not in written for t in off_device):
        result = policy.promote(function, args, kwargs, PATCH)
        if result is not NotImplemented:
            return result
    return aligned(function, args, kwargs)


def _align_packing(edits: Edits) -> None:
    edits.wrap(*internals.PACK_SEQUENCE, _pack)


def _pack(pack: Any, padded: Tensor, lengths: Tensor, /, *rest: Any) -> Any:
    """Move the lengths to the CPU, where they belong wherever the data is."""
    return pack(padded, lengths if lengths.is_cpu else place(lengths, operands.CPU), *rest)


def _align_seeds(edits: Edits) -> None:
    backward_engine.adjust_seeds(edits, _seeds_beside)


def _seeds_beside(outputs: Sequence[Any], seeds: Seeds) -> Seeds:
    """Move each first gradient to its output, as in `grad(y, x, grad_outputs=torch.ones(n))`."""

    def beside(output: Any, seed: Any) -> Any:
        return place(seed, output.device) if is_mixed((output, seed)) else seed

    return tuple(map(beside, outputs, seeds)) if len(outputs) == len(seeds) else seeds


def _bring_state(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Move optimizer state to its parameter, where the fused and foreach forms check it in C++."""
    for group in optimizer.param_groups:
        if not (group.get("fused") or group.get("foreach")):
            continue
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                may_stay = key == "step" and not group.get("fused")
                if isinstance(value, Tensor) and value.device != parameter.device and not may_stay:
                    state[key] = place(value, parameter.device, cached=False)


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
    """By kernels: wrapping `__getitem__` would make tensors sequences, and break `tensor([t, u])`."""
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
    return place(t, far[0].device, result) if t.is_cpu else result


def _index_put(
    op: OpOverload, native: Any, t: Tensor, indices: Any, values: Tensor, *rest: Any
) -> Any:
    """Move the indices and values to the table; this is the backward of `_index`."""
    if all(i.is_cpu or i.device == t.device for i in operands.tensors(indices)):
        return native(t, indices, values, *rest)
    near = [None if i is None else i.to(t.device) for i in indices]
    return op(t, near, values.to(t.device).to(t.dtype), *rest)
