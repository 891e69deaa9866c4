"""Every way to put a tensor, module, generator or checkpoint on CUDA puts it on MPS."""

import functools
from typing import Any

import torch
import torch.utils._device
from torch import Tensor, nn
from torch._subclasses.functional_tensor import FunctionalTensor

from ... import events
from ...edits import Edits
from ..shared import functions, pinning, tensor_types
from ..shared.operands import MPS
from .devices import FRAMEWORKS, PATCH, caller, is_cuda, translate

_IS_CUDA: Any = vars(torch._C.TensorBase)["is_cuda"]


def install(edits: Edits) -> None:
    for owner, name in functions.taking("device"):
        if name not in ("to", "pin_memory", "is_pinned", "device"):
            edits.wrap(owner, name, _device_keyword)
    edits.wrap(Tensor, "to", _to)
    edits.wrap(torch._C._nn, "_parse_to", _first_argument)  # Module.to, and Lightning's
    edits.set(torch, "Generator", _generator_class(torch.Generator))
    edits.wrap(torch.utils._device.DeviceContext, "__init__", _to)
    edits.wrap(Tensor, "cuda", _tensor_cuda)
    if "cuda" in vars(FunctionalTensor):  # what `torch.compile` traces with
        edits.wrap(FunctionalTensor, "cuda", _tensor_cuda)
    edits.wrap(nn.Module, "cuda", _module_cuda)
    edits.set(Tensor, "is_cuda", property(_is_cuda))
    edits.wrap(Tensor, "record_stream", lambda original, t, stream: None)
    edits.wrap(Tensor, "type", _type)
    edits.wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
    for name, dtype in tensor_types.DTYPES.items():
        if hasattr(torch.cuda, name):
            edits.set(
                torch.cuda,
                name,
                _TensorType(name, (), {"dtype": dtype, "__module__": "torch.cuda"}),
            )
    edits.wrap(torch.serialization, "default_restore_location", _restore_location)
    edits.wrap(torch.UntypedStorage, "cuda", _storage_cuda)
    edits.wrap_if_present(torch.jit, "load", _load_script)
    pinning.install(edits)


def _device_keyword(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = translate(kwargs["device"])
    if kwargs.get("pin_memory") and pinning.is_broken():
        kwargs["pin_memory"] = False
    return function(*args, **kwargs)


def _first_argument(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (translate(args[0]), *args[1:])
    return _device_keyword(function, *args, **kwargs)


def _to(method: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (translate(args[0]), *args[1:])
    elif "device" in kwargs:
        kwargs["device"] = translate(kwargs["device"])
    return method(owner, *args, **kwargs)


def _tensor_cuda(
    _: Any, t: Tensor, /, device: Any = None, non_blocking: bool = False, **options: Any
) -> Tensor:
    options.pop("async", None)
    return t.to(translate("cuda" if device is None else device), **options)


def _module_cuda(_: Any, module: nn.Module, /, device: Any = None) -> nn.Module:
    return module.to(translate("cuda" if device is None else device))


def _storage_cuda(_: Any, storage: Any, /, device: Any = None, *args: Any, **kwargs: Any) -> Any:
    translate("cuda" if device is None else device)
    return storage.mps()


def _is_cuda(t: Tensor) -> bool:
    return _IS_CUDA.__get__(t) or (t.is_mps and caller() not in FRAMEWORKS)


def _type(type_: Any, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    device, dtype = tensor_types.parse(tensor_types.first_argument(args, kwargs))
    return t.to(translate(device), dtype) if device == "cuda" else type_(t, *args, **kwargs)


def _set_default_tensor_type(setter: Any, /, t: Any) -> None:
    """A CPU type ends a CUDA one, as it does on CUDA."""
    device, dtype = tensor_types.parse(t)
    if device == "cuda" and dtype is not None:
        torch.set_default_dtype(dtype)
        torch.set_default_device(translate(device))
        _by_tensor_type.append(device)
        return
    setter(t)
    if _by_tensor_type:
        _by_tensor_type.clear()
        torch.set_default_device(None)


_by_tensor_type: list[str] = []


def _restore_location(restore: Any, /, storage: Any, location: str) -> Any:
    """Whichever GPU a checkpoint was saved on, it is loaded onto the one that there is."""
    if not is_cuda(location):
        return restore(storage, location)
    events.record(PATCH, "moved", "a CUDA checkpoint was loaded onto mps", nbytes=storage.nbytes())
    return restore(storage, "mps")


def _load_script(load: Any, /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return load(f, translate(map_location), *args, **kwargs)


@functools.cache
def _generator_class(real: Any) -> type:
    """Its constructor is out of a wrapper's reach. What this one makes is a plain Generator."""

    class Constructor(type(real)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> torch.Generator:
            return real(translate(device))

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    return Constructor("Generator", (real,), {"__module__": "torch", "__doc__": real.__doc__})


class _TensorType(type):
    """`torch.cuda.FloatTensor` and its kin, which are constructors and not real classes."""

    dtype: torch.dtype
    is_cuda = True
    is_sparse = False
    layout = torch.strided

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        target = translate("cuda" if device is None else device)
        if len(args) == 1 and (isinstance(args[0], Tensor) or getattr(args[0], "ndim", 0) > 0):
            return torch.as_tensor(args[0], dtype=cls.dtype, device=target)
        return getattr(torch, cls.__name__)(*args).to(MPS)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.is_mps and value.dtype is cls.dtype
