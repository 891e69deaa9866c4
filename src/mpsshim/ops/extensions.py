"""Run other packages' ops on the CPU if they have no code for MPS, as torchvision's and torch_scatter's.

Some have a kernel for the CPU alone. Others have one kernel for every device, which may call torch's
own ops or may refuse MPS, so it is tried first.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mpsshim.ops import cpu_fallback, refusals
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, kernels, operands
from mpsshim.pytorch.internals import Key, OpOverload
from mpsshim.pytorch.operands import Args, Kwargs

# Other namespaces of torch itself, whose tensors MPS cannot hold or whose ops must not move.
_TORCHS_OWN = {
    *("aten", "prim", "prims", "c10d", "_c10d_functional", "c10d_functional", "_dtensor"),
    *("quantized", "_quantized", "quantization", "sparse", "mkldnn", "mkl", "onednn", "symm_mem"),
    *("mkldnn_prepacked", "prepacked", "inductor", "higher_order", "profiler", "rngprims", "_test"),
}


def cover(edits: Edits) -> None:
    """Cover the ops that exist, and those that are registered later."""
    covered: dict[str, Edits] = {}
    attempt = functools.partial(_attempt, edits.name)

    def cover(names: Iterable[str]) -> None:
        for name in names:
            if name.partition("::")[0] in _TORCHS_OWN or name in covered:
                continue
            is_missing = kernels.is_missing(name)
            if kernels.has_kernel(name, Key.CPU) if is_missing else not _has_code_for_mps(name):
                covered[name] = edits.nested("other_packages")
                kernels.intercept(covered[name], name, attempt)

    def looked_up(lookup: Function, namespace: Any, name: str, /) -> Any:
        """Cover all of a C++ extension's ops when one is looked up: its backward ops never are."""
        packet, prefix = lookup(namespace, name), f"{namespace.name}::"
        if namespace.name not in _TORCHS_OWN:
            cover(op for op in internals.all_ops() if op.startswith(prefix))
        return packet

    def registered(impl: Function, library: Any, /, op_name: Any, *args: Any, **kwargs: Any) -> Any:
        """Cover an op that is registered from Python, unless the new kernel serves MPS."""
        if library.ns in _TORCHS_OWN or not isinstance(op_name, (str, OpOverload)):
            return impl(library, op_name, *args, **kwargs)
        short = op_name if isinstance(op_name, str) else op_name.name()
        name = f"{library.ns}::{short.rpartition('::')[2]}"
        if name in covered:
            covered.pop(name).undo()
            kernels.forget_schemas()  # a notebook may have defined the op anew
        result = impl(library, op_name, *args, **kwargs)
        cover(filter(internals.is_op, [name]))
        return result

    cover(internals.all_ops())
    if internals.has("other packages' ops"):
        watch = edits.nested("watch")
        watch.stays = True  # an op that is registered in a pause is needed after it
        watch.wrap(*internals.OP_LOOKUP, looked_up)
        watch.wrap(torch.library.Library, "impl", registered)


def _has_code_for_mps(name: str) -> bool:
    return kernels.has_kernel(name, Key.MPS) or kernels.has_kernel(name, Key.AutogradMPS)


def _attempt(
    patch: str, op: OpOverload, native: kernels.Native, /, *args: Any, **kwargs: Any
) -> Any:
    if native is None:
        return _on_cpu(patch, op, args, kwargs, "no MPS kernel")
    if not all(map(operands.has_values, operands.tensors((args, kwargs)))):  # the compiler's
        return native(*args, **kwargs)
    return refusals.attempt(_after_refusal, patch, True, op, native, *args, **kwargs)


def _after_refusal(
    patch: str, op: OpOverload, native: Function, args: Args, kwargs: Kwargs, saved: refusals.Saved
) -> Any:
    """It is the device that was refused, so contiguous copies would not help."""
    return _on_cpu(patch, op, args, kwargs, "it takes only CPU tensors")


def _on_cpu(patch: str, op: OpOverload, args: Args, kwargs: Kwargs, why: str) -> Any:
    """An extension seldom declares what it writes, as torch_scatter's `out` shows, so look."""
    declared = set(map(id, operands.targets(op, args, kwargs)))
    changed: list[tuple[Tensor, Tensor]] = []

    def watched(*cpu_args: Any, **cpu_kwargs: Any) -> Any:
        given, copies = operands.tensors((args, kwargs)), operands.tensors((cpu_args, cpu_kwargs))
        before = [
            (t, copy, copy.detach().clone())
            for t, copy in zip(given, copies, strict=True)
            if t.is_mps and t.layout is torch.strided and id(t) not in declared
        ]
        result = op(*cpu_args, **cpu_kwargs)
        changed.extend((t, copy) for t, copy, old in before if not _is_unchanged(copy, old))
        return result

    result = cpu_fallback.on_cpu(op, args, kwargs, patch, why, via=watched)
    for t, copy in changed:
        operands.write(t, copy)
    return result


def _is_unchanged(now: Tensor, old: Tensor) -> bool:
    return now.shape == old.shape and torch.allclose(now, old, rtol=0, atol=0, equal_nan=True)
