"""Copy MPS tensors in the thread that sends them, at the moment of the call.

Queues, pools and executors pickle later, in a thread of their own. By then the program may have
written to the tensor, and may be using the GPU, which two threads must not do at once.
"""

import functools
import gc
import pickle
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from mpsshim.patches.processes import pickling
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import workers
from mpsshim.recording import callsites

# What these refer to is not pickled with them.
_NOT_SEARCHED = (Tensor, type, types.ModuleType, types.FunctionType, types.FrameType)


class _Pickled:
    """An object that has been pickled already. It is unpickled as that object."""

    def __init__(self, obj: object) -> None:
        self.error: Exception | None = None
        try:
            self._data = bytes(ForkingPickler.dumps(obj))
        except Exception as error:
            self.error = error

    def __reduce__(self) -> Any:
        if self.error is not None:
            raise self.error  # where a pool or an executor looks out for it
        return pickle.loads, (self._data,)


def install(edits: Edits) -> None:
    def cover_queues(module: types.ModuleType) -> None:
        for queue in (module.Queue, module.JoinableQueue):
            edits.wrap(queue, "put", _put)

    def cover_pools(module: types.ModuleType) -> None:
        for name in ("apply_async", "map_async", "starmap_async", "imap", "imap_unordered"):
            wrapper: Function = _apply if name == "apply_async" else _map
            edits.wrap(module.Pool, name, functools.partial(_in_processes, module, wrapper))
        for name in ("map", "starmap"):
            edits.wrap(module.Pool, name, _wait_for_map)

    def cover_executors(module: types.ModuleType) -> None:
        edits.wrap(module.ProcessPoolExecutor, "submit", _submit)

    edits.when_imported("multiprocessing.queues", cover_queues)
    edits.when_imported("multiprocessing.pool", cover_pools)
    edits.when_imported("concurrent.futures.process", cover_executors)


def _holds_mps_tensor(obj: object) -> bool:
    """Look for one as the garbage collector would. Pickling, to find out, has side effects."""
    level, seen = [obj], set[int]()
    while level:
        if any(issubclass(type(x), Tensor) and pickling.is_on_mps(x) for x in level):  # type: ignore[arg-type]
            return True
        holders = {id(x): x for x in level if not issubclass(type(x), _NOT_SEARCHED)}
        new = [x for key, x in holders.items() if key not in seen]
        seen.update(holders)
        level = list(filter(gc.is_tracked, gc.get_referents(*new)))
    return False


def _copied(obj: object) -> object:
    return _Pickled(obj) if _holds_mps_tensor(obj) else obj


def _put(put: Function, queue: Any, /, obj: object, *args: Any, **kwargs: Any) -> Any:
    if not workers.feeds_by_forking_pickler(queue):  # loky's has a pickler of its own
        return put(queue, obj, *args, **kwargs)
    obj = _copied(obj)
    if type(obj) is _Pickled and obj.error is not None:
        if torch.utils.data.get_worker_info() is None:
            raise obj.error
        # Raise it in the loader, which would otherwise only say that its worker has died.
        obj = pickling.Unpickled(_fail, f"a DataLoader worker could not send a batch: {obj.error}")
    return put(queue, obj, *args, **kwargs)


def _fail(message: str) -> None:
    raise RuntimeError(message)


def _in_processes(
    pools: Any, wrapper: Function, method: Function, pool: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(pool, pools.ThreadPool):  # it pickles nothing
        return method(pool, *args, **kwargs)
    return wrapper(functools.partial(method, pool), *args, **kwargs)


def _apply(
    apply: Function, /, func: Any, args: Any = (), kwds: Any = None, *rest: Any, **options: Any
) -> Any:
    kwds = {} if kwds is None else kwds
    if callable(func) and _holds_mps_tensor((func, args, kwds)):
        func, args, kwds = _Pickled(functools.partial(func, *args, **kwds)), (), {}
    return apply(func, args, kwds, *rest, **options)


def _map(method: Function, /, func: Any, iterable: Any, *rest: Any, **options: Any) -> Any:
    """Copy the tensors of a list, tuple or tensor now. Any other iterable may be endless or lazy."""
    if isinstance(iterable, (list, tuple, Tensor)) and _holds_mps_tensor(iterable):
        iterable = list(map(_copied, iterable))
    return method(_copied(func), iterable, *rest, **options)


def _wait_for_map(method: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Note the caller's line. While it waits the pool may copy, a chunk at a time, in its thread."""
    sites = callsites.locate()
    pickling.waiting_callers.append(sites)
    try:
        return method(*args, **kwargs)
    finally:
        pickling.waiting_callers.remove(sites)


def _submit(submit: Function, executor: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if callable(fn) and _holds_mps_tensor((fn, args, kwargs)):
        return submit(executor, _Pickled(functools.partial(fn, *args, **kwargs)))
    return submit(executor, fn, *args, **kwargs)
