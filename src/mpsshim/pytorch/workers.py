"""The private torch names that work with other processes needs, looked up as in `internals.py`."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals, kernels
from mpsshim.pytorch.internals import Key, Part, find, place

PART: Part = "worker processes"

_is_in_bad_fork = find(PART, "mps:_is_in_bad_fork")
state_of = find(PART, "_utils:_get_obj_state")
_set_attributes = find(PART, "_utils:_set_obj_state")
_swap_contents = find(PART, ":_C._swap_tensor_impl")
_without_transforms = find(PART, ":_C._DisableFuncTorch")
NEW_SHARED_STORAGE = place(PART, ":UntypedStorage._new_shared")
PIN_BATCH = place(PART, "utils.data._utils.pin_memory:pin_memory")

# MPS has kernels for these, but they touch neither the GPU nor a tensor's values.
_METADATA_OPS = frozenset(
    f"aten::{name}"
    for name in ("as_strided", "view", "_reshape_alias", "unfold", "is_set_to", "is_pinned")
)


def availability_was_asked() -> bool:
    """Whether `is_available()` or its kin, which create the Metal device, ran here or before a fork.

    torch's flag for a bad fork does not settle it. `manual_seed` arms that flag too, although it
    creates no device, and making a tensor does not arm it.
    """
    for name in ("is_available", "is_macos_or_newer", "is_macos13_or_newer"):
        cache_info = getattr(vars(torch.backends.mps).get(name), "cache_info", None)
        if cache_info is not None and cache_info().currsize:
            return True
    was_seeded = getattr(torch.mps, "_default_mps_generator", None) is not None
    return bool(_is_in_bad_fork()) and not was_seeded


def is_collecting_results() -> bool:
    """Whether this is the thread in which a process pool or an executor unpickles results."""
    thread = threading.current_thread()
    code = getattr(thread, "_target", None) or type(thread)
    return getattr(code, "__qualname__", "") in ("Pool._handle_results", "_ExecutorManagerThread")


def feeds_by_forking_pickler(queue: object) -> bool:
    """Whether a queue pickles as multiprocessing's own does, which a subclass may change."""
    standard = sys.modules["multiprocessing.queues"].Queue
    return all(getattr(type(queue), n) is getattr(standard, n) for n in ("_start_thread", "_feed"))


@contextlib.contextmanager
def as_in_a_new_thread() -> Iterator[None]:
    """Make tensors that take nothing from the caller's inference mode, transform or other mode."""
    with torch.inference_mode(False), _without_transforms(), internals.without_dispatch_modes():
        yield


def become(t: Tensor, other: Tensor) -> None:
    """Give `t` the contents, class and attributes of a new tensor, which is left unusable."""
    _swap_contents(t, other)
    t.__class__ = type(other)
    vars(t).update(vars(other))


def set_state(t: Tensor, state: Any) -> None:
    """Give a tensor what `state_of` took from another, as torch's own unpickling does."""
    if type(t).__setstate__ is Tensor.__setstate__:
        _set_attributes(t, state)
    else:
        t.__setstate__(state)


def replace_every_kernel(edits: Edits, kernel: Callable[..., NoReturn]) -> None:
    """Have each op that would use the GPU call this kernel instead."""
    libraries: dict[str, Any] = {}
    with kernels._override_warning_hidden():
        for name in set(internals.ops_with_kernel("MPS")) - _METADATA_OPS:
            namespace = name.partition("::")[0]
            if namespace not in libraries:
                libraries[namespace] = internals.new_library("IMPL", namespace, "")
                edits.on_undo(libraries[namespace].reset)
            libraries[namespace].impl(name, Key.MPS, kernel)
