"""Operands on different devices are brought together. Opt-in: it changes what a program means.

Without it: "Expected all tensors to be on the same device", or one of MPS's other wordings.
Reported in https://github.com/huggingface/sentence-transformers/issues/2800.

It uses wrappers rather than a `TorchFunctionMode`, which reaches one thread and costs more.
"""

import torch

from mpsshim.dtypes import policy
from mpsshim.patches.device_align import calls, special_cases
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits


def apply(edits: Edits) -> None:
    facts.MPS_IS_USED.establish()  # it needs the dormant wrappers for CUDA too
    policy.prepare(edits)
    calls.install(edits)
    special_cases.install(edits)


def probe() -> None:
    on_cpu = torch.nn.Linear(2, 1)
    result = on_cpu(torch.ones(1, 2, device="mps"))
    torch.testing.assert_close(result.cpu(), on_cpu(torch.ones(1, 2)))
