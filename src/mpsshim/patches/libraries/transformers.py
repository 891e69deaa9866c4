"""`from_pretrained` loads weights onto MPS in one thread.

Without it: transformers 5 converts a checkpoint's tensors on the device from a pool of threads,
which crashes torch up to 2.14 (https://github.com/huggingface/trl/issues/7220). Weights for the CPU
keep the pool.
"""

import importlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import quirks
from mpsshim.recording import events

_LOADER = "transformers.core_model_loading"


def unneeded() -> str | None:
    return None if quirks.threads_can_crash() else "this torch can be used from several threads"


def apply(edits: Edits) -> None:
    edits.wrap(importlib.import_module(_LOADER), "spawn_materialize", _in_this_thread)


def probe() -> None:
    with ThreadPoolExecutor(1) as pool:
        job = importlib.import_module(_LOADER).spawn_materialize(pool, torch.ones(1), "mps")
    assert not isinstance(job, Future), "a weight is loaded in another thread"


def _in_this_thread(
    spawn: Function, /, thread_pool: Any, tensor: Any, device: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Without a pool, the loader reads a weight when it needs it. A Mac has no other GPU than MPS."""
    if thread_pool is not None and device is not None and str(device) not in ("cpu", "meta"):
        thread_pool = None
        events.record("transformers", "workaround", "a weight was loaded without a pool of threads")
    return spawn(thread_pool, tensor, device, *args, **kwargs)
