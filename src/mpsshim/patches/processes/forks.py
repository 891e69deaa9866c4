"""In a child that was forked after the Metal device was created, make any use of MPS an error.

Metal does not survive a fork: such a child crashes or hangs. torch cannot be asked whether the
device exists without creating it, so wrappers watch for its first use, and then come off.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from mpsshim.base import locks, versions
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import first_use, internals, workers

_DEVICE_QUERIES = """device_count synchronize empty_cache current_allocated_memory
    driver_allocated_memory recommended_max_memory set_per_process_memory_fraction"""


class Unusable(Tensor):
    """A tensor that was sent to a process that cannot use MPS. It can only be sent on.

    The error waits for its first use, since a pool hangs if a worker cannot unpickle a task.
    """

    plain_class: type[Tensor] = Tensor  # what it is again in another process

    @classmethod
    def __torch_function__(cls, /, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return "<an MPS tensor in a forked process, which cannot use it: start it with 'spawn'>"


def install(edits: Edits) -> None:
    first_use.watch(edits)
    edits.when(facts.FORKED_WITH_DEVICE, _refuse_mps)
    edits.until(facts.DEVICE_EXISTS, _watch_queries)


def _watch_queries(edits: Edits) -> None:
    edits.stays = True
    for name in _DEVICE_QUERIES.split():
        edits.wrap_if_present(torch.mps, name, _query)
    edits.wrap_if_present(getattr(torch, "accelerator", None), "synchronize", _query)
    if versions.torch_is("<2.13") and internals.has("backward passes"):
        edits.wrap(*internals.BACKWARD_ENGINE, _query)  # in 2.5 even a pass on the CPU creates it


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "MPS cannot be used in a process that was forked after its parent had used MPS or called "
        "is_available(). Start it with 'spawn': multiprocessing.get_context('spawn'), or "
        "DataLoader(..., multiprocessing_context='spawn')."
    )


def _query(query: Function, /, *args: Any, **kwargs: Any) -> Any:
    facts.DEVICE_EXISTS.establish()
    return query(*args, **kwargs)


def _refuse_mps(edits: Edits) -> None:
    workers.replace_every_kernel(edits, _refuse)
    edits.wrap(torch.mps, "synchronize", _refuse)


def _after_fork() -> None:
    """Refuse MPS if a process that this one was forked from has created the Metal device."""
    if facts.DEVICE_EXISTS.holds or workers.availability_was_asked():
        facts.FORKED_WITH_DEVICE.establish()


locks.after_fork(_after_fork)
