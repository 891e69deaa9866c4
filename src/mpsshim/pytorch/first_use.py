"""Watch the ways onto the device, until the first tensor has taken one.

torch cannot be asked whether MPS is in use without creating the Metal device. A call that names
`mps` wakes the dormant wrappers before it runs, so that it is served as any later call is. Every
other way, C++'s included, is seen by a kernel on the first allocation.
"""

import contextlib
import functools
import gc
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from mpsshim.patching.edits import Edits, handle_of
from mpsshim.patching.facts import MPS_IS_USED, TENSOR_IS_ON_GPU
from mpsshim.patching.proxies import Function
from mpsshim.patching.shared_edits import shared
from mpsshim.pytorch import internals, kernels, schemas

Kind = TypeVar("Kind")

_OUTERMOST = 1_000_000  # a patch may make the tensor without calling the function that it wraps


def deferred(edits: Edits) -> Edits:
    """Edits whose wrappers wait until the program uses MPS."""
    watch(edits)
    return edits.dormant_until(MPS_IS_USED)


@shared
def watch(edits: Edits) -> None:
    """Keep the facts about the use of MPS current, inside `mpsshim.disabled()` too."""
    edits.rank, edits.stays = _OUTERMOST, True
    if edits.late and not TENSOR_IS_ON_GPU.holds:
        _note(instances_of(Tensor))
        if gc.get_freeze_count():  # frozen tensors cannot be found
            MPS_IS_USED.establish()
    edits.until(MPS_IS_USED, _watch_requests)
    edits.until(TENSOR_IS_ON_GPU, _watch_tensors)


def instances_of(kind: type[Kind]) -> list[Kind]:
    """The objects of a class that Python holds, for what happened before anyone watched."""
    return [value for value in gc.get_objects() if issubclass(type(value), kind)]


def _watch_requests(edits: Edits) -> None:
    for owner, name in schemas.taking("device"):
        edits.wrap(owner, name, _watcher(owner, name))
    for name in ("trace", "trace_module"):  # it runs twice, and must meet the same wrappers
        edits.wrap_if_present(torch.jit, name, _wake)


def _watcher(owner: Any, name: str) -> Function:
    def make(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        device = args[1] if name == "to" and len(args) > 1 else None
        if kwargs:
            device = kwargs.get("device", device)
        if device is None or (type(device) is str and device == "cpu") or not _is_mps(device):
            return function(*args, **kwargs) if kwargs else function(*args)
        MPS_IS_USED.establish()
        return handle_of(owner, name)(*args, **kwargs)

    return make


def _is_mps(device: Any) -> bool:
    if not isinstance(device, (Tensor, torch.dtype)):
        with contextlib.suppress(TypeError, RuntimeError), internals.without_torch_function():
            return torch.device(device).type == "mps"
    return False


def _wake(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    MPS_IS_USED.establish()
    return function(*args, **kwargs)


def _watch_tensors(edits: Edits) -> None:
    for owner in (torch, torch.utils.dlpack):  # it allocates nothing
        edits.wrap(owner, "from_dlpack", _note_result)
    if internals.has("Python kernels"):
        for name in ("aten::empty.memory_format", "aten::empty_strided"):
            kernels.register(edits, name, internals.Key.MPS, functools.partial(_allocate, name))


def _allocate(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Establishing the fact removes this kernel, so the call then reaches the device's own."""
    TENSOR_IS_ON_GPU.establish()
    with internals.without_torch_function():
        return kernels.resolve(name)(*args, **kwargs)


def _note_result(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    _note([result := function(*args, **kwargs)])
    return result


def _note(tensors: Iterable[Tensor]) -> None:
    with internals.without_torch_function():
        is_on_gpu = any(map(internals.TensorBase.is_mps.__get__, tensors))
    if is_on_gpu:
        TENSOR_IS_ON_GPU.establish()
