"""Notice a float64 CPU scalar that needs a gradient, whose backward through MPS takes a kernel.

The wrappers on arithmetic see one as it is used. Ops without a wrapper, such as `mul_`, do not, so
it is also looked for where it is made. A longer tensor counts too, since its elements are such
scalars, and so does a download that needs a gradient, since any op on the CPU may widen it.
"""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mpsshim.dtypes.hosted.tensor import Hosted
from mpsshim.dtypes.request import DOUBLES
from mpsshim.patching.edits import Edits
from mpsshim.patching.facts import MPS_IS_USED, SCALAR_NEEDS_GRADIENT
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import backward_engine, first_use, internals

# Judged as each pass starts: a parameter may be on its way to the GPU, and a scalar's
# `requires_grad` may be assigned at any time.
_undecided: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def watch(edits: Edits) -> None:
    later = first_use.deferred(edits)
    later.wrap(Tensor, "requires_grad_", _note_result)
    later.wrap(Tensor, "cpu", _note_result)
    later.wrap(nn.Parameter, "__new__", _note_result)
    later.wrap(nn.Module, internals.CONVERT_STATE, _note_converted)
    later.wrap(torch.utils, "swap_tensors", _swap)
    backward_engine.install(edits)
    edits.when(MPS_IS_USED, _look_back)


def note(values: Iterable[object]) -> None:
    if SCALAR_NEEDS_GRADIENT.holds:
        return
    with internals.without_torch_function():
        for t in values:
            if not isinstance(t, Tensor) or t.dtype not in DOUBLES or not _is_on_cpu(t):
                continue
            if t.requires_grad and not (isinstance(t, nn.Parameter) and t.dim()):
                SCALAR_NEEDS_GRADIENT.establish()
            elif t.requires_grad or t.numel() <= 1:
                _undecided[id(t)] = t
                backward_engine.before_next_pass.add(_decide)


def noted(result: Any, source: object = None) -> Any:
    """Look at what a call returned, and at the tensor that it may have downloaded."""
    with internals.without_torch_function():
        is_from_gpu = isinstance(source, Tensor) and source.is_mps and isinstance(result, Tensor)
        if is_from_gpu and result.requires_grad and _is_on_cpu(result):
            SCALAR_NEEDS_GRADIENT.establish()
    note([result])
    return result


def _look_back(edits: Edits) -> None:
    if gc.get_freeze_count():  # frozen tensors cannot be found
        SCALAR_NEEDS_GRADIENT.establish()
    elif not SCALAR_NEEDS_GRADIENT.holds:
        note(first_use.instances_of(Tensor))


def _decide() -> None:
    with internals.without_torch_function():
        left = [t for t in _undecided.values() if t.dtype in DOUBLES and _is_on_cpu(t)]
        if any(t.requires_grad for t in left):
            SCALAR_NEEDS_GRADIENT.establish()
    _undecided.clear()
    note(left)


def _is_on_cpu(t: Tensor) -> bool:
    return t.is_cpu and not isinstance(t, Hosted)


def _note_result(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return noted(function(*args, **kwargs), args[0])


def _note_converted(convert: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    result = convert(module, *args, **kwargs)
    note(nn.Module.parameters(module, recurse=False))
    return result


def _swap(swap: Function, /, t1: Tensor, t2: Tensor) -> None:
    """Let go of the two for a moment: torch refuses a tensor that has a weak reference."""
    for t in (t1, t2):
        _undecided.pop(id(t), None)
    try:
        swap(t1, t2)
    finally:
        note((t1, t2))
