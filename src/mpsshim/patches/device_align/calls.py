"""Wrap every function that takes several tensors, and align a call that mixes devices."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from mpsshim.base import mps_errors
from mpsshim.dtypes import policy
from mpsshim.dtypes.request import DOUBLES
from mpsshim.patches.device_align.repair import (
    PATCH,
    aligned,
    has_cpu_operand_beside_mps,
    is_mixed,
)
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import mapping, operands, schemas
from mpsshim.pytorch.internals import NATIVE_FUNCTIONS

_MIXED = re.compile(mps_errors.MIXED_DEVICES)
_SEVERAL_TENSORS = r"Tensor(\([^)]*\))?\??\[\]|Tensor\b.*, Tensor\b(?!\(.!\) out$)"
# Mixing devices is their purpose.
_NEVER_ALIGNED = {"copy_", "to", "type_as", "set_", "is_set_to"}
_NEVER_ALIGNED |= {"view_as", "expand_as", "reshape_as"}  # these read only a shape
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


def install(edits: Edits) -> None:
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


def _align_before_call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Align before calling: MPS has no common device check, and some kernels crash on a mixture."""
    if _may_be_mixed(args, kwargs) and has_cpu_operand_beside_mps(function, args, kwargs):
        return aligned(function, args, kwargs)
    return _retry_on_device_error(function, *args, **kwargs)


def _may_be_mixed(args: operands.Args, kwargs: operands.Kwargs) -> bool:
    """Whether a call needs a closer look. One with a handler is seen again when that makes it."""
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
    if len(columns) < 2 or not any(is_mixed(row) for row in zip(*columns, strict=False)):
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
