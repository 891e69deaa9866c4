"""`set_gpu_default_device()` chooses MPS where there is no CUDA.

Without it: "No GPU available: torch.cuda.is_available() == False" (DeepSensor 0.4).
Training then needs the `neuralprocesses` patch too, since DeepSensor never passes `dtype_lik`.
"""

import importlib
from typing import Any

import torch

from mpsshim.base import versions
from mpsshim.patching.edits import Edits
from mpsshim.recording import events

_MODULE = "deepsensor.train.train"


def apply(edits: Edits) -> None:
    edits.wrap(importlib.import_module(_MODULE), "set_gpu_default_device", _choose_mps)


def probe() -> None:
    importlib.import_module("deepsensor.torch")
    importlib.import_module(_MODULE).set_gpu_default_device()
    assert torch.zeros(1).is_mps


def _choose_mps(choose: Any, /, *args: Any, **kwargs: Any) -> Any:
    backend = getattr(importlib.import_module("deepsensor").backend, "str", None)
    if backend != "torch" or torch.cuda.is_available() or not versions.mps_responds():
        return choose(*args, **kwargs)
    torch.set_default_device("mps")
    importlib.import_module("lab").set_global_device("mps:0")
    events.record("deepsensor", "workaround", "set_gpu_default_device() chose MPS")
    return None
