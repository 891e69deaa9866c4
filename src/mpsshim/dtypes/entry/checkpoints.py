"""Ask the policy about the tensors of a file that is loaded straight onto MPS.

These loaders put raw bytes on the device and name their dtype afterwards, so the bytes themselves
must be converted.
"""

import contextvars
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes import policy
from mpsshim.dtypes.hosted import layouts, saving, support
from mpsshim.dtypes.hosted.tensor import host
from mpsshim.dtypes.request import Request
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, quirks, subclasses
from mpsshim.pytorch.operands import MPS, map_tensors, names_mps

# torch's old format fills its storages only after it has built every tensor.
_unfilled: contextvars.ContextVar[list[Callable[[], object]]] = contextvars.ContextVar("unfilled")
_conversions: "weakref.WeakKeyDictionary[Any, Tensor]" = weakref.WeakKeyDictionary()  # by storage


def install(edits: Edits) -> None:
    edits.wrap(*internals.REBUILD_TENSOR, _rebuild)
    edits.wrap(*internals.REBUILD_TENSOR_WITH_DTYPE, _rebuild_with_dtype)
    edits.wrap(*subclasses.REBUILD_WITH_STATE, _rebuild_with_state)
    internals.forget_allowed_globals()
    edits.wrap(*subclasses.LOAD_ZIP_FORMAT, _load)
    edits.wrap(*internals.LOAD_OLD_FORMAT, _legacy_load)
    edits.wrap_if_present(torch.jit, "load", _load_script)
    edits.when_imported("safetensors", lambda module: edits.wrap(module, "safe_open", _safe_open))


def values_are_unread() -> bool:
    """Whether this thread is building the tensors of a file whose values come afterwards."""
    return _unfilled.get(None) is not None


def _rebuild(rebuild: Function, /, storage: Any, offset: int, size: Any, stride: Any) -> Any:
    if asked := _request(storage, storage.dtype):
        return _converted(storage, asked).as_strided(size, stride, offset).detach()
    return rebuild(storage, offset, size, stride)


def _rebuild_with_dtype(rebuild: Function, /, storage: Any, *rest: Any) -> Any:
    """The arguments after the storage are offset, size, stride, requires_grad, hooks and dtype."""
    if asked := _request(storage, rest[5]):
        storage = internals.typed_storage(_converted(storage, asked))
        rest = (*rest[:5], storage.dtype, *rest[6:])
    return rebuild(storage, *rest)


def _rebuild_with_state(rebuild: Function, /, *args: Any) -> Any:
    """A tensor that was hosted is hosted again, whatever the mode is now."""
    result = rebuild(*args)
    if not (saving.was_hosted(result) and policy.can_host()):
        return result
    if layouts.must_be_hosted(result):
        layouts.note_hosting()
    elif torch.float64 not in policy.CLAIMED:
        return result
    support.ensure()
    host(result)
    return result


def _load(load: Function, file: Any, map_location: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = saving.map_location.set(map_location)
    try:
        return load(file, map_location, *args, **kwargs)
    finally:
        saving.map_location.reset(token)


def _request(storage: Any, dtype: torch.dtype) -> Request | None:
    asked = policy.request(dtype, named=False)
    return asked if asked and internals.untyped(storage).device.type == "mps" else None


def _converted(storage: Any, asked: Request) -> Tensor:
    """A storage's values as one flat tensor, so that tensors that shared memory still do."""
    if storage not in _conversions:
        raw = torch.empty(0, dtype=torch.uint8, device=MPS).set_(internals.untyped(storage))

        def values() -> Tensor:
            return raw.cpu().view(asked.dtype)

        if (later := _unfilled.get(None)) is None:
            flat = policy.move(values(), MPS, asked.patch)
        else:
            length = len(raw) // asked.dtype.itemsize
            flat = policy.call(torch.empty, (length,), {"device": MPS}, asked)
            later.append(lambda: flat.data.copy_(values()))
        _conversions[storage] = flat
    return _conversions[storage]


def _legacy_load(load: Function, /, *args: Any, **kwargs: Any) -> Any:
    token = _unfilled.set([])
    try:
        result = _load(load, *args, **kwargs)
        for fill in _unfilled.get():
            fill()
    finally:
        _unfilled.reset(token)
    return result


def _load_script(
    load: Function, /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any
) -> Any:
    start = f.tell() if hasattr(f, "seekable") and f.seekable() else None
    try:
        return load(f, map_location, *args, **kwargs)
    except (TypeError, RuntimeError) as error:
        if not policy.is_refusal(error):
            raise
    if start is not None:
        f.seek(start)
    return load(f, "cpu", *args, **kwargs).to(MPS)


def _safe_open(
    safe_open: Function, /, filename: Any, framework: str, *args: Any, **kwargs: Any
) -> Any:
    """Read such a file on the CPU: on a Mac safetensors hands Metal buffers to torch directly."""
    device = args[0] if args else kwargs.get("device")
    if framework in ("pt", "torch", "pytorch") and names_mps(device):
        file = safe_open(filename, framework, **{**kwargs, "device": "cpu"})
        stored = {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
        stored -= set(quirks.float8_on_mps().values())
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
