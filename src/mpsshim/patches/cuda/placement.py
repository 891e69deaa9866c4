"""Every way to put a tensor, module, generator or checkpoint on CUDA puts it on MPS."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from mpsshim.dtypes.entry import tensor_type
from mpsshim.ops import pinning
from mpsshim.patches.cuda.devices import PATCH, is_cuda, translate
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import arguments, compiler, internals, quirks, schemas
from mpsshim.pytorch.operands import MPS
from mpsshim.recording import events
from mpsshim.recording.callers import FRAMEWORKS, caller

_IS_CUDA: Any = vars(internals.TensorBase)["is_cuda"]
_type_set_the_device = False


def install(edits: Edits) -> None:
    internals.require("conversions")
    for owner, name in schemas.taking("device"):
        if name not in ("to", "pin_memory", "is_pinned", "device"):
            edits.wrap(owner, name, _device_keyword)
    edits.wrap(Tensor, "to", _to)
    edits.wrap(*internals.PARSE_TO, _first_argument)  # Module.to, and Lightning's
    edits.set(torch, "Generator", _generator_class(torch.Generator))
    internals.optional(edits, "the default device", _translate_default_device)
    edits.wrap(Tensor, "cuda", _tensor_cuda)
    if (traced := internals.compiler_tensor_class()) and "cuda" in vars(traced):
        edits.wrap(traced, "cuda", _tensor_cuda)
    edits.wrap(nn.Module, "cuda", _module_cuda)
    edits.set(Tensor, "is_cuda", property(_is_cuda))
    edits.when_imported(compiler.MODULE, lambda _: compiler.answer_is_cuda(edits, _says_cuda))
    edits.set(PackedSequence, "is_cuda", property(lambda packed: _is_cuda(packed.data)))
    edits.wrap(Tensor, "record_stream", lambda original, t, stream: None)
    tensor_type.convert_types_of(edits, "cuda", lambda t, dtype: t.to(translate("cuda"), dtype))
    edits.wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
    for name, dtype in arguments.DTYPES.items():
        if hasattr(torch.cuda, name):
            kind = _TensorType(name, (), {"dtype": dtype, "__module__": "torch.cuda"})
            edits.set(torch.cuda, name, kind)
    edits.wrap(torch.serialization, "default_restore_location", _restore_location)
    edits.wrap(torch.UntypedStorage, "cuda", _storage_cuda)
    edits.wrap_if_present(torch.jit, "load", _load_script)
    pinning.install(edits)


def _translate_default_device(edits: Edits) -> None:
    edits.wrap(*internals.DEFAULT_DEVICE_CONTEXT, _to)


def _device_keyword(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = translate(kwargs["device"])
    if kwargs.get("pin_memory") and quirks.pinning_is_broken():
        kwargs["pin_memory"] = False
    return function(*args, **kwargs)


def _first_argument(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (translate(args[0]), *args[1:])
    return _device_keyword(function, *args, **kwargs)


def _to(method: Function, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (translate(args[0]), *args[1:])
    elif "device" in kwargs:
        kwargs["device"] = translate(kwargs["device"])
    return method(owner, *args, **kwargs)


def _tensor_cuda(
    _: Function, t: Tensor, /, device: Any = None, non_blocking: bool = False, **options: Any
) -> Tensor:
    options.pop("async", None)
    return t.to(translate("cuda" if device is None else device), **options)


def _module_cuda(
    _: Callable[[nn.Module, Any], nn.Module], module: nn.Module, /, device: Any = None
) -> nn.Module:
    return module.to(translate("cuda" if device is None else device))


def _storage_cuda(
    _: Function, storage: Any, /, device: Any = None, *args: Any, **kwargs: Any
) -> Any:
    translate("cuda" if device is None else device)
    return storage.mps()


def _is_cuda(t: Tensor) -> bool:
    return _IS_CUDA.__get__(t) or (t.is_mps and caller() not in FRAMEWORKS)


def _says_cuda(device: torch.device, asker: str) -> bool:
    return device.type == "mps" and asker.partition(".")[0] not in FRAMEWORKS


def _set_default_tensor_type(setter: Callable[[Any], None], /, t: Any) -> None:
    """Make a CUDA type set the default device. A CPU type ends that, as it does on CUDA."""
    global _type_set_the_device
    device, dtype = arguments.parse_type(t)
    if device == "cuda" and dtype is not None:
        torch.set_default_dtype(dtype)
        torch.set_default_device(translate(device))
        _type_set_the_device = True
        return
    setter(t)
    if _type_set_the_device:
        _type_set_the_device = False
        torch.set_default_device(None)


def _restore_location(restore: Callable[[Any, str], Any], /, storage: Any, location: str) -> Any:
    """Load a storage onto MPS, whichever CUDA device it was saved from."""
    if not is_cuda(location):
        return restore(storage, location)
    what = "a CUDA checkpoint was loaded onto mps"
    events.record(PATCH, "moved", what, nbytes=storage.nbytes(), message="cuda")
    return restore(storage, "mps")


def _load_script(
    load: Function, /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any
) -> Any:
    return load(f, translate(map_location), *args, **kwargs)


@functools.cache
def _generator_class(real: Any) -> type:
    """A class that makes plain Generators on MPS: the real constructor cannot be wrapped."""

    class Constructor(type(real)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> Any:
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

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        target = translate("cuda" if device is None else device)
        if len(args) == 1 and (isinstance(args[0], Tensor) or getattr(args[0], "ndim", 0) > 0):
            return torch.as_tensor(args[0], dtype=cls.dtype, device=target)
        return getattr(torch, cls.__name__)(*args).to(MPS)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.is_mps and value.dtype is cls.dtype
