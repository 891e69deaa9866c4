"""The functions of `torch.cuda`, answered from MPS. Calls from torch itself reach the originals."""

import collections
import contextlib
import functools
import inspect
import itertools
import os
import types
from collections.abc import Callable
from typing import Any

import torch

from mpsshim.patches.cuda import streams
from mpsshim.patches.cuda.devices import refuse, require_first, translate
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, quirks
from mpsshim.recording.callers import FRAMEWORKS, caller

_CAPABILITY = (7, 5)  # has float16 units, and is too old for code to try CUDA-only attention
_MODULES = (torch.cuda, torch.cuda.memory, torch.cuda.random)
_DEFAULT_STREAM = streams.Stream()
_peak = 0


def install(edits: Edits) -> None:
    for name, answer in _AVAILABILITY.items():
        edits.wrap(torch.cuda, name, functools.partial(_unless_from, FRAMEWORKS, answer))
    for names, answer in _ANSWERS.items():
        wrapper = functools.partial(_unless_from, {"torch"}, answer)
        for owner, name in itertools.product(_MODULES, names.split()):
            edits.wrap_if_present(owner, name, wrapper)
    stand_ins = {"Event": streams.Event, "Stream": streams.Stream, "CUDAGraph": _no_graphs}
    for name, make in stand_ins.items():
        edits.wrap(getattr(torch.cuda, name), "__new__", functools.partial(_new, make))
    edits.wrap(torch.cuda.device, "__init__", _device_context)
    edits.wrap(torch.random, "fork_rng", _fork_rng)
    for name in ("preferred_linalg_library", "preferred_blas_library"):
        edits.wrap(torch.backends.cuda, name, lambda get, backend=None: get())
    internals.optional(edits, "generators", _share_generator)
    for name in ("range_push", "range_pop", "mark"):
        edits.wrap(torch.cuda.nvtx, name, streams.nothing)


def _share_generator(edits: Edits) -> None:
    edits.set(torch.cuda, "default_generators", (internals.mps_generator(),))
    wrapper = functools.partial(_unless_from, {"torch"}, internals.mps_generator().initial_seed)
    for owner in _MODULES:
        edits.wrap_if_present(owner, "initial_seed", wrapper)


def _unless_from(
    callers: set[str], answer: Function, original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """Call `answer` in place of the original, unless the call comes from one of these packages."""
    return (original if caller() in callers else answer)(*args, **kwargs)


def _new(make: Function, new: Function, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return new(cls, *args, **kwargs) if caller() == "torch" else make(*args, **kwargs)


def _device_context(init: Callable[[Any, Any], None], context: Any, /, device: Any) -> None:
    require_first(device)
    init(context, -1)  # a negative index makes the context do nothing


def _fork_rng(fork: Function, /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(fork).bind(*args, **kwargs)
    if call.arguments.get("device_type") in (None, "cuda") and caller() != "torch":
        named = call.arguments.get("devices")
        devices = [0] if named is None else [translate(device) for device in named]
        call.arguments.update(devices=devices, device_type="mps")
    return fork(*call.args, **call.kwargs)


def _for_device(answer: Callable[[], Any]) -> Function:
    """Give a function the `device` argument of its CUDA counterpart."""

    def checked(device: Any = None, *args: Any, **kwargs: Any) -> Any:
        require_first(device)
        return answer()

    return checked


def _allocated() -> int:
    """The bytes in use. MPS keeps no peak, so the peak is the most that this has returned."""
    global _peak
    now = torch.mps.current_allocated_memory()
    _peak = max(_peak, now)
    return now


def _reset_peak() -> None:
    global _peak
    _peak = torch.mps.current_allocated_memory()


def _total_memory() -> int:
    if hasattr(torch.mps, "recommended_max_memory"):
        return torch.mps.recommended_max_memory()
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _memory_stats() -> dict[str, int]:
    reserved = torch.mps.driver_allocated_memory()
    figures = {"allocated": (_allocated(), _peak), "active": (_allocated(), _peak)}
    stats: dict[str, int] = collections.defaultdict(int)
    for kind, (current, peak) in {**figures, "reserved": (reserved, reserved)}.items():
        stats[f"{kind}_bytes.all.current"], stats[f"{kind}_bytes.all.peak"] = current, peak
    return stats


def _name() -> str:
    return getattr(torch.backends.mps, "get_name", lambda: "Apple GPU")() + " (MPS)"


def _properties() -> types.SimpleNamespace:
    cores = getattr(torch.backends.mps, "get_core_count", lambda: 1)()
    major, minor = _CAPABILITY
    return types.SimpleNamespace(
        name=_name(),
        major=major,
        minor=minor,
        total_memory=_total_memory(),
        multi_processor_count=cores,
    )


def _set_rng_states(states: Any) -> None:
    for state in list(states)[:1]:
        torch.mps.set_rng_state(state)


def _no_graphs(*args: Any, **kwargs: Any) -> None:
    refuse("CUDA graphs have no counterpart on MPS")


_AVAILABILITY: dict[str, Function] = {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "device_count": lambda: 1,
    "is_bf16_supported": lambda *args, **kwargs: quirks.autocast_supports_bfloat16(),
}
_ANSWERS: dict[str, Function] = {
    "init ipc_collect set_stream set_sync_debug_mode reset_accumulated_memory_stats": streams.nothing,
    "current_device": lambda: 0,
    "set_device": _for_device(streams.nothing),
    "stream": lambda *args, **kwargs: contextlib.nullcontext(),
    "synchronize": _for_device(torch.mps.synchronize),
    "manual_seed manual_seed_all": lambda seed: torch.mps.manual_seed(int(seed)),
    "seed seed_all": torch.mps.seed,
    "get_rng_state": _for_device(torch.mps.get_rng_state),
    "get_rng_state_all": lambda: [torch.mps.get_rng_state()],
    "set_rng_state": lambda new_state, device=None: torch.mps.set_rng_state(new_state),
    "set_rng_state_all": _set_rng_states,
    "empty_cache": torch.mps.empty_cache,
    "memory_allocated": _for_device(_allocated),
    "max_memory_allocated": _for_device(lambda: max(_allocated(), _peak)),
    "memory_reserved max_memory_reserved memory_cached max_memory_cached": _for_device(
        torch.mps.driver_allocated_memory
    ),
    "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached": _for_device(
        _reset_peak
    ),
    "mem_get_info": _for_device(
        lambda: (_total_memory() - torch.mps.driver_allocated_memory(), _total_memory())
    ),
    "memory_stats": _for_device(_memory_stats),
    "memory_summary": _for_device(
        lambda: f"{_name()}: {_allocated()} of {_total_memory()} bytes allocated"
    ),
    "set_per_process_memory_fraction": lambda fraction, device=None: (
        torch.mps.set_per_process_memory_fraction(float(fraction))
    ),
    "get_device_name": _for_device(_name),
    "get_device_capability": _for_device(lambda: _CAPABILITY),
    "get_device_properties": _for_device(_properties),
    "is_current_stream_capturing is_tf32_supported": lambda: False,
    "current_stream default_stream": _for_device(lambda: _DEFAULT_STREAM),
    "make_graphed_callables": _no_graphs,
}
