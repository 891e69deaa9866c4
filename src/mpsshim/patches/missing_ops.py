"""Every op with a CPU kernel and no MPS kernel runs: on the device if it can, else on the CPU.

Without it: "The operator ... is not currently implemented for the MPS device", for 127 to 284 ops
by release. Tracked in https://github.com/pytorch/pytorch/issues/141287.
"""

import threading
from typing import Any

import torch

from mpsshim.base import versions
from mpsshim.base.exceptions import StrictError
from mpsshim.ops import cpu_fallback, decompositions, extensions, forced
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import errors, first_use, internals, kernels, operands, quirks
from mpsshim.pytorch.internals import OpOverload, schema_of
from mpsshim.pytorch.kernels import Native
from mpsshim.recording import events

_PATCH = "missing_ops"
# The `out=` forms of these ops are registered for every device, but refuse MPS if the op does.
_MISSING_WITH_THEIR_OP = {"aten::mode": "aten::mode.values"}
# A Mac registers these, but only to send them to the CPU, where no report would see them.
_SENT_TO_THE_CPU = {
    "embedding_renorm_": "",
    "linalg_svd": "<2.14",
    "linalg_svd.U": "<2.14",
    "col2im": "<2.8",
    "upsample_nearest3d.vec": "<2.8",
    "im2col": "<2.6",
    "bitwise_left_shift.Tensor_out": "<2.5",
    "bitwise_right_shift.Tensor_out": "<2.5",
}
_thread = threading.local()


class _NeedsCpu(Exception):
    """Abandons a decomposition that needs another missing op: one CPU fallback is cheaper."""


def apply(edits: Edits) -> None:
    internals.require("Python kernels")
    internals.optional(edits, "decompositions")
    first_use.watch(edits)  # before torch 2.9, some kernels wait for it
    registered = internals.ops_with_kernel
    on_cpu = registered("CPU")
    missing = set(on_cpu).difference(*(registered(key.name) for key in kernels.RUN_ON_MPS))
    missing.update(name for name in on_cpu if kernels.is_ours(name) and kernels.is_missing(name))
    missing.update(out for op, out in _MISSING_WITH_THEIR_OP.items() if op in missing)
    for name in sorted(missing):
        if name.startswith("aten::"):
            kernels.intercept(edits, name, _run)
    for name, releases in _SENT_TO_THE_CPU.items():
        if versions.torch_is(releases):
            kernels.intercept(edits, f"aten::{name}", _run, above_autograd=True)
    edits.when(facts.MPS_IS_USED, extensions.cover)
    internals.optional(edits, "other packages' ops")
    forced.install(edits)


def probe() -> None:
    x = torch.tensor([0.1, 0.5, 0.9])
    torch.testing.assert_close(torch.special.ndtri(x.to("mps")).cpu(), torch.special.ndtri(x))


def _run(op: OpOverload, native: Native, /, *args: Any, **kwargs: Any) -> Any:
    """Compute a missing op from its decomposition or, failing that, on the CPU."""
    under_way = getattr(_thread, "under_way", ())
    decomposition = decompositions.find(op)
    if decomposition is not None and op not in under_way:
        _thread.under_way = (*under_way, op)
        try:
            return _on_device(op, decomposition, args, kwargs)
        except Exception as error:  # the CPU kernel either copes or gives torch's own error
            if isinstance(error, StrictError) or errors.is_device_failure(error):
                raise
        finally:
            _thread.under_way = under_way
    if under_way:
        raise _NeedsCpu
    return cpu_fallback.on_cpu(op, args, kwargs, _PATCH, "no MPS kernel")


def _on_device(
    op: OpOverload, decomposition: Function, args: operands.Args, kwargs: operands.Kwargs
) -> Any:
    outs = {argument.name for argument in schema_of(op).arguments if argument.is_out}
    # A decomposition computes in its operands' dtype, as a kernel does.
    with quirks.without_autocast():
        result = decomposition(*args, **{k: v for k, v in kwargs.items() if k not in outs})
    side_outputs = {id(t) for t in operands.side_outputs(op, args, kwargs)}
    if targets := [t for t in operands.targets(op, args, kwargs) if id(t) not in side_outputs]:
        values = list(operands.tensors(result))
        pairs = list(zip(targets, values, strict=True))
        if outs and any(t.dtype != value.dtype or not t.is_mps for t, value in pairs):
            raise _NeedsCpu  # each kernel has its own rule for a cast
        written = tuple(operands.write(target, value) for target, value in pairs)
        result = written[0] if len(written) == 1 else written
    what = f"{operands.name_of(op)} was built from other ops on the device"
    events.record(_PATCH, "workaround", what, nbytes=operands.nbytes(result))
    return result
