"""Every op with a CPU kernel and no MPS kernel runs: on the device if it can, else on the CPU.

Without it: "The operator ... is not currently implemented for the MPS device", for 127 to 284 ops
by release. Tracked in https://github.com/pytorch/pytorch/issues/141287.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from mpsshim.base import versions
from mpsshim.base.exceptions import StrictError
from mpsshim.ops import cpu_fallback, decompositions, forced
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import errors, internals, kernels, operands, quirks
from mpsshim.pytorch.internals import Key, OpOverload, schema_of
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
# Other namespaces of torch itself, whose tensors MPS cannot hold or whose ops must not move.
_TORCHS_OWN = {
    *("aten", "prim", "prims", "c10d", "_c10d_functional", "c10d_functional", "_dtensor"),
    *("quantized", "_quantized", "quantization", "sparse", "mkldnn", "mkl", "onednn", "symm_mem"),
    *("mkldnn_prepacked", "prepacked", "inductor", "higher_order", "profiler", "rngprims", "_test"),
}
_thread = threading.local()


class _NeedsCpu(Exception):
    """Abandons a decomposition that needs another missing op: one CPU fallback is cheaper."""


def apply(edits: Edits) -> None:
    internals.require("Python kernels")
    internals.optional(edits, "decompositions")
    registered = internals.ops_with_kernel
    on_cpu = registered("CPU")
    missing = set(on_cpu).difference(*(registered(key.name) for key in kernels.RUN_ON_MPS))
    missing.update(name for name in on_cpu if kernels.is_ours(name) and kernels.is_missing(name))
    missing.update(out for op, out in _MISSING_WITH_THEIR_OP.items() if op in missing)
    others = _OtherPackages(edits)
    for name in sorted(missing):
        if name.startswith("aten::"):
            kernels.intercept(edits, name, _run)
        else:
            others.cover(name)
    for name, releases in _SENT_TO_THE_CPU.items():
        if versions.torch_is(releases):
            kernels.intercept(edits, f"aten::{name}", _run, above_autograd=True)
    internals.optional(edits, "other packages' ops", others.watch)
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
    with _without_autocast():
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


def _without_autocast() -> contextlib.AbstractContextManager[Any]:
    """A kernel computes in its operands' dtype; autocast would halve a decomposition's products."""
    if quirks.autocast_supports_mps() and torch.is_autocast_enabled("mps"):
        return torch.autocast("mps", enabled=False)
    return contextlib.nullcontext()


class _OtherPackages:
    """Covers ops such as torchvision's, which are registered after torch is imported."""

    def __init__(self, edits: Edits) -> None:
        self._covered: dict[str, Edits] = {}
        self._nested = functools.partial(edits.nested, "other_packages")

    def watch(self, edits: Edits) -> None:
        edits.wrap(*internals.OP_LOOKUP, self.looked_up)
        edits.wrap(torch.library.Library, "impl", self.registered)

    def cover(self, name: str) -> None:
        if name.partition("::")[0] in _TORCHS_OWN or name in self._covered:
            return
        if kernels.has_kernel(name, Key.CPU) and kernels.is_missing(name):
            self._covered[name] = self._nested()
            kernels.intercept(self._covered[name], name, _run)

    def looked_up(self, lookup: Callable[[Any, str], Any], namespace: Any, name: str, /) -> Any:
        """Cover all of a C++ extension's ops when one is looked up: its backward ops never are."""
        packet = lookup(namespace, name)
        if namespace.name not in _TORCHS_OWN:
            prefix = f"{namespace.name}::"
            for op in internals.ops_with_kernel("CPU"):
                if op.startswith(prefix):
                    self.cover(op)
        return packet

    def registered(
        self, impl: Function, library: Any, /, op_name: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Cover an op that is registered from Python, unless the new kernel serves MPS."""
        if library.ns in _TORCHS_OWN or not isinstance(op_name, (str, OpOverload)):
            return impl(library, op_name, *args, **kwargs)
        short = op_name if isinstance(op_name, str) else op_name.name()
        name = f"{library.ns}::{short.rpartition('::')[2]}"
        if name in self._covered:
            self._covered.pop(name).undo()
        result = impl(library, op_name, *args, **kwargs)
        if internals.is_op(name):
            self.cover(name)
        return result
