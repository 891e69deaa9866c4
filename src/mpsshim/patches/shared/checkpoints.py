"""Dtype substitution when a file is loaded straight onto MPS.

These loaders put raw bytes on the device and name their dtype afterwards, so the bytes themselves
must be converted.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._weights_only_unpickler
from torch import Tensor

from ...edits import Edits
from . import conversion
from .operands import MPS, map_tensors, names_mps
from .substitutes import SUBSTITUTES

# torch's old format fills its storages only after it has built every tensor.
_unfilled: contextvars.ContextVar[list[Callable[[], object]]] = contextvars.ContextVar("unfilled")


def install(edits: Edits) -> None:
    edits.wrap(torch._utils, "_rebuild_tensor", _rebuild)
    edits.wrap(torch._utils, "_rebuild_tensor_v3", _rebuild_v3)
    torch._weights_only_unpickler._get_allowed_globals.cache_clear()  # it may hold the original
    edits.wrap_if_present(torch.serialization, "_legacy_load", _legacy_load)
    edits.wrap_if_present(torch.jit, "load", _load_script)
    edits.when_imported("safetensors", lambda module: edits.wrap(module, "safe_open", _safe_open))


def _rebuild(rebuild: Any, /, storage: Any, *layout: Any) -> Tensor:
    if storage.dtype in SUBSTITUTES and storage._untyped_storage.device.type == "mps":
        storage = _converted(storage, storage.dtype)
    return rebuild(storage, *layout)


def _rebuild_v3(rebuild: Any, /, storage: Any, *rest: Any) -> Tensor:
    """The arguments after the storage are offset, size, stride, requires_grad, hooks and dtype."""
    if rest[5] in SUBSTITUTES and storage._untyped_storage.device.type == "mps":
        storage = _converted(storage, rest[5])
        rest = (*rest[:5], storage.dtype, *rest[6:])
    return rebuild(storage, *rest)


def _converted(storage: Any, dtype: torch.dtype) -> Any:
    """One new storage for each old one, so that tensors that shared memory still do."""
    if "_mpsshim_converted" not in vars(storage):
        raw = torch.empty(0, dtype=torch.uint8, device=MPS).set_(storage._untyped_storage)

        def values() -> Tensor:
            return conversion.to_mps(raw.cpu().view(dtype), dtype, *SUBSTITUTES[dtype])

        if (later := _unfilled.get(None)) is None:
            new = values()
        else:
            new = raw.new_empty(len(raw) // dtype.itemsize, dtype=SUBSTITUTES[dtype].dtype)
            later.append(lambda: new.data.copy_(values()))
        storage._mpsshim_converted = new._typed_storage()
    return storage._mpsshim_converted


def _legacy_load(load: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = _unfilled.set([])
    try:
        result = load(*args, **kwargs)
        for fill in _unfilled.get():
            fill()
    finally:
        _unfilled.reset(token)
    return result


def _load_script(load: Any, /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    start = f.tell() if hasattr(f, "seekable") and f.seekable() else None
    try:
        return load(f, map_location, *args, **kwargs)
    except (TypeError, RuntimeError) as error:
        if not conversion.is_refusal(error):
            raise
    if start is not None:
        f.seek(start)
    return load(f, "cpu", *args, **kwargs).to(MPS)


def _safe_open(safe_open: Any, /, filename: Any, framework: str, *args: Any, **kwargs: Any) -> Any:
    """On a Mac safetensors hands Metal buffers to torch directly, past `Tensor.to`."""
    device = args[0] if args else kwargs.get("device")
    if framework in ("pt", "torch", "pytorch") and names_mps(device):
        file = safe_open(filename, framework, **{**kwargs, "device": "cpu"})
        stored = {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
        if any(dtype.startswith(("F64", "F8_")) for dtype in stored):
            return _OntoMps(file)
    return safe_open(filename, framework, *args, **kwargs)


class _OntoMps:
    """A safetensors file, or a slice of one, that is read on the CPU and gives MPS tensors."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._call, getattr(self._source, name))

    def __getitem__(self, index: Any) -> Any:
        return self._call(self._source.__getitem__, index)

    def get_slice(self, name: str) -> "_OntoMps":
        return _OntoMps(self._source.get_slice(name))

    def __enter__(self) -> "_OntoMps":
        return self

    def __exit__(self, *error: object) -> None:
        self._source.__exit__(*error)

    @staticmethod
    def _call(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        return map_tensors(lambda t: t.to(MPS), method(*args, **kwargs))
