"""Teach multiprocessing's pickler, which every queue, pipe, pool and process uses, MPS tensors.

While an object is pickled, each such tensor only takes a slot. Afterwards all are copied together,
and the pickle is put into an envelope with their memory. A pickle with none is left as it is.
"""

import contextvars
import functools
import io
import operator
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.hooks import warn_if_has_hooks

from mpsshim.dtypes.hosted import shared_values, support
from mpsshim.dtypes.hosted.tensor import Hosted, host, plain_leaf
from mpsshim.patches.processes import cargo, receivers, shared_memory
from mpsshim.patches.processes.forks import Unusable
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, workers
from mpsshim.pytorch.operands import CPU, MPS
from mpsshim.recording import callsites, events

_ORDINARY = (Tensor, nn.Parameter)
# Gives the tensors of the message that is being unpickled, and uploads them at the first call.
_arrived: contextvars.ContextVar[Callable[[], dict[int, Tensor]]] = contextvars.ContextVar(
    "arrived"
)
# The lines at which callers wait in `Pool.map`, whose tasks are pickled in another thread.
waiting_callers: list[callsites.Sites] = []


def install(edits: Edits) -> None:
    edits.wrap(ForkingPickler, "__init__", _init)
    edits.set(ForkingPickler, "dump", _dump)
    # Unlike a registered reducer, this sees subclasses too, and leaves torch's reducers in place.
    edits.set(ForkingPickler, "reducer_override", _reduce)


def is_on_mps(t: Tensor) -> bool:
    """Whether the program takes this tensor for an MPS one."""
    with internals.without_torch_function():
        return isinstance(t, (Hosted, Unusable)) or t.is_mps


def _init(init: Function, pickler: Any, /, *args: Any, **kwargs: Any) -> None:
    init(pickler, *args, **kwargs)
    pickler.mpsshim_file = args[0] if args else None


def _dump(pickler: Any, obj: object, /) -> None:
    file = getattr(pickler, "mpsshim_file", None)
    if not isinstance(file, io.BytesIO):
        return pickle.Pickler.dump(pickler, obj)
    start, items = file.tell(), list[cargo.Item]()
    pickler.mpsshim_items, pickler.mpsshim_met_mps = items, False
    try:
        pickle.Pickler.dump(pickler, obj)
    finally:
        del pickler.mpsshim_items
    if not pickler.mpsshim_met_mps:
        return
    if blocks := cargo.pack(items):
        _record(sum(len(block.data) for block in blocks))
    file.seek(start)
    # It names torch first: imported from this module, torch would find the patch half loaded.
    envelope = Unpickled(operator.getitem, (Tensor, Unpickled(_open, blocks, file.read())), 1)
    file.seek(start)
    file.truncate()
    pickler.clear_memo()
    pickle.dump(envelope, file, pickle.HIGHEST_PROTOCOL)


class Unpickled:
    """Stands in a pickle for the result of a call, which the receiver makes."""

    def __init__(self, function: Function, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


def _open(blocks: list[cargo.Block], contents: bytes) -> Any:
    token = _arrived.set(functools.cache(functools.partial(cargo.unpack, blocks)))
    try:
        return pickle.loads(contents)
    finally:
        _arrived.reset(token)


def _reduce(pickler: Any, obj: Any) -> Any:
    if type(obj) is receivers.Awaited:
        receivers.upload()
    if type(obj) is torch.UntypedStorage and obj.device.type == "mps":
        whole = torch.empty(0, dtype=torch.uint8, device=MPS).set_(obj)
        return operator.methodcaller("untyped_storage"), (whole,)
    if not (issubclass(type(obj), Tensor) and is_on_mps(obj)):
        return NotImplemented
    items = getattr(pickler, "mpsshim_items", None)
    if items is None:  # what has gone to this file cannot be put into an envelope
        return pickle.loads, (bytes(ForkingPickler.dumps(obj)),)
    pickler.mpsshim_met_mps = True
    with internals.without_torch_function():
        return _reduce_tensor(obj, items, pickler.dispatch_table)


def _reduce_tensor(t: Tensor, items: list[cargo.Item], reducers: dict[type, Any]) -> Any:
    shared_values.refresh(t)
    is_hosted = isinstance(t, Hosted)
    kind = t.plain_class if isinstance(t, (Hosted, Unusable)) else type(t)
    is_ordinary = kind in _ORDINARY
    if not is_ordinary and (kind in reducers or _pickles_itself(kind)):
        if isinstance(t, Hosted) and kind.__reduce_ex__ is not nn.Parameter.__reduce_ex__:
            return _from_file, (_as_file(plain_leaf(t)), None, t.requires_grad, True)
        return NotImplemented  # the tensors or the storage that it names come back here
    if is_ordinary and t.requires_grad and not t.is_leaf:
        return reduce_tensor(t)  # torch refuses it, as on the CPU
    warn_if_has_hooks(t)
    if kind is nn.Parameter:
        shared_memory.note_sent_parameter()
    if t.layout is torch.strided and not t.is_nested:
        items.append(cargo.Item(len(items), t, is_hosted))
        recipe: Any = _from_slot, (len(items) - 1, kind, t.requires_grad, is_hosted)
    else:
        values = internals.plain_to(t.detach(), CPU)
        recipe = _from_file, (_as_file(values), kind, t.requires_grad, is_hosted)
    if is_ordinary:  # torch sends no attributes of these
        return recipe
    return *recipe, workers.state_of(t) or None, None, None, workers.set_state


def _pickles_itself(kind: type[Tensor]) -> bool:
    if issubclass(kind, (nn.UninitializedParameter, nn.UninitializedBuffer)):
        return False  # its own recipe forgets the device and the dtype
    return (
        kind.__reduce_ex__ is not Tensor.__reduce_ex__
        or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    )


def _as_file(t: Tensor) -> bytes:
    """A CPU tensor of any layout or class, by value."""
    file = io.BytesIO()
    torch.save(t, file)
    _record(file.tell())
    return file.getvalue()


def _from_file(
    data: bytes, kind: type[Tensor] | None, requires_grad: bool, is_hosted: bool
) -> Tensor:
    with internals.without_torch_function():
        t = torch.load(io.BytesIO(data), weights_only=False)
    if not (is_hosted or facts.FORKED_WITH_DEVICE.holds):
        t = t.to(MPS)
    return _as_sent(t, kind or type(t), requires_grad, is_hosted)


def _from_slot(slot: int, kind: type[Tensor], requires_grad: bool, is_hosted: bool) -> Tensor:
    unpacked = _arrived.get()

    def make() -> Tensor:
        return _as_sent(unpacked()[slot], kind, requires_grad, is_hosted)

    return receivers.now_or_later(make) if kind in _ORDINARY else make()


def _as_sent(t: Any, kind: type[Tensor], requires_grad: bool, is_hosted: bool) -> Tensor:
    """Give a new tensor the class and the place that its original had."""
    is_hosted = is_hosted or isinstance(t, Hosted)
    with internals.without_torch_function():
        if hasattr(kind, "__slots__") and type(t) is not kind:  # such a class cannot be assigned
            t = t.as_subclass(kind)
        t.requires_grad = requires_grad
    t.__class__ = kind
    if is_hosted:
        support.ensure()
        host(t)
    elif facts.FORKED_WITH_DEVICE.holds:
        t.__class__, t.plain_class = Unusable, kind
    result: Tensor = t
    return result


def _record(nbytes: int) -> None:
    what = "tensors were sent to another process as copies"
    advice = "a write in one process does not reach the other"
    sites = callsites.locate()
    if sites[0] == callsites.UNKNOWN:
        sites = next(iter(waiting_callers[-1:]), sites)
    events.record(
        "processes", "workaround", what, nbytes=nbytes, advice=advice, message="copied", sites=sites
    )
