"""Watch the ways onto the device, until the first tensor has taken one.

torch cannot be asked whether MPS is in use without creating the Metal device. A call that names
`mps` wakes the dormant wrappers before it runs, so that it is served as any later call is.
"""

import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mpsshim.patching.edits import Edits, handle_of
from mpsshim.patching.facts import MPS_IS_USED, TENSOR_IS_ON_GPU
from mpsshim.patching.proxies import Function
from mpsshim.patching.shared_edits import shared
from mpsshim.pytorch import internals, schemas

_Device = torch.device
_MPS = frozenset(("mps", "mps:0", torch.device("mps"), torch.device("mps", 0)))
_OUTERMOST = 1_000_000  # a patch may make the tensor without calling the function that it wraps


def deferred(edits: Edits) -> Edits:
    """Edits whose wrappers wait until the program uses MPS."""
    watch(edits)
    return edits.dormant_until(MPS_IS_USED)


@shared
def watch(edits: Edits) -> None:
    """Keep the facts about the use of MPS current."""
    if edits.late and not TENSOR_IS_ON_GPU.holds:
        _note(live_tensors())
    if TENSOR_IS_ON_GPU.holds:
        return
    ways = edits.nested("ways onto the device")
    ways.rank, ways.stays = _OUTERMOST, True
    for owner, name in schemas.taking("device"):
        ways.wrap(owner, name, _watcher(owner, name))
    for owner, name in internals.ways_onto_a_device():
        ways.wrap_if_present(owner, name, _note_result)
    for kind in (internals.OpOverload, type(torch.ops.aten.add)):
        ways.set(kind, "__call__", _op_watcher(kind.__call__))  # a handle would slow each op more
    edits.when(TENSOR_IS_ON_GPU, lambda edits: ways.undo())


def live_tensors() -> list[Tensor]:
    """The tensors that Python holds, for what happened before anyone watched."""
    found = gc.get_referrers(*with_subclasses(Tensor))  # an object refers to its class
    return [value for value in found if issubclass(type(value), Tensor)]


def _watcher(owner: Any, name: str) -> Function:
    def make(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if MPS_IS_USED.holds:
            return _note_result(function, *args, **kwargs)
        device = args[1] if name == "to" and len(args) > 1 else None
        if kwargs:
            device = kwargs.get("device", device)
        kind = type(device)  # a number is an index of the machine's accelerator
        if kind is int or ((kind is str or kind is _Device) and device in _MPS):
            MPS_IS_USED.establish()
            return handle_of(owner, name)(*args, **kwargs)
        return function(*args, **kwargs) if kwargs else function(*args)

    return make


def _note_result(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    _note([result := function(*args, **kwargs)])
    return result


def _op_watcher(call: Function) -> Function:
    def call_op(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return call(*args)
        return _note_result(call, *args, **kwargs) if "device" in kwargs else call(*args, **kwargs)

    return call_op


def _note(values: Iterable[object]) -> None:
    with internals.without_torch_function():
        is_on_gpu = any(map(_is_on_gpu, values))
    if is_on_gpu:
        TENSOR_IS_ON_GPU.establish()


def _is_on_gpu(value: Any) -> bool:
    if issubclass(type(value), torch.nn.Module):
        return any(t.is_mps for t in (*value.parameters(), *value.buffers()))
    return issubclass(type(value), Tensor) and bool(internals.TensorBase.is_mps.__get__(value))


def with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(with_subclasses, kind.__subclasses__()))
