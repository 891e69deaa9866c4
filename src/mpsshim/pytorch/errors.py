"""Tell a failure of the device from a kernel's refusal of its input."""

import re

import torch

_FAILURES: tuple[type[BaseException], ...] = (
    MemoryError,
    torch.cuda.OutOfMemoryError,
    getattr(torch, "AcceleratorError", MemoryError),  # from torch 2.8
)
# MPS raises these as plain RuntimeErrors.
_FAILURE_MESSAGES = re.compile(r"out of memory|Invalid buffer size|command buffer exited", re.I)


def is_device_failure(error: BaseException) -> bool:
    """Whether memory ran out or an earlier kernel failed. Such an error must reach the program."""
    return isinstance(error, _FAILURES) or bool(_FAILURE_MESSAGES.search(str(error)))
