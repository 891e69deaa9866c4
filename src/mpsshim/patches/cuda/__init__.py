"""Code written for CUDA runs on MPS. Opt-in: it changes what a program means.

Without it: "Torch not compiled with CUDA enabled", or a silent run on the CPU.
Objects keep their classes, so pickles and `isinstance` hold.
"""

import torch

from mpsshim.base import versions
from mpsshim.patches.cuda import arguments, distributed, namespace, placement, training
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.recording import events


def unneeded() -> str | None:
    if not versions.mps_available():
        return "no MPS device"
    with events.muted():  # it is not the program that asks
        return "CUDA is available" if torch.cuda.is_available() else None


def apply(edits: Edits) -> None:
    facts.MPS_IS_USED.establish()  # the watch for "mps" lies outside the wrappers that read "cuda"
    placement.install(edits)
    namespace.install(edits)
    training.install(edits)
    arguments.install(edits)
    distributed.install(edits)


def probe() -> None:
    assert torch.nn.Linear(2, 1).cuda()(torch.ones(1, 2, device="cuda:0")).is_mps
