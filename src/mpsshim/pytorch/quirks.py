"""What differs between releases of torch and macOS, each named once.

The version ranges of faulty kernels stand in their rows, in `kernel_limits` and `kernel_bugs`.
"""

import functools

import torch

from mpsshim.base import versions
from mpsshim.pytorch import internals


def autocast_supports_mps() -> bool:
    return versions.torch_is(">=2.5")


def is_autocasting() -> bool:
    return autocast_supports_mps() and torch.is_autocast_enabled("mps")


def mps_has_bfloat16() -> bool:
    return versions.macos_at_least(14)


def autocast_supports_bfloat16() -> bool:
    return versions.torch_is(">=2.6") and mps_has_bfloat16()


@functools.cache
def mps_has_coo() -> bool:
    """Whether sparse COO tensors can be on MPS. Older releases cannot even name their dispatch key."""
    if not (versions.torch_is(">=2.9") and internals.has("Python kernels")):
        return False
    return "aten::_sparse_coo_tensor_with_dims" in internals.ops_with_kernel("SparseMPS")


def pinning_is_broken() -> bool:
    """Whether `pin_memory()` fails, or gives an MPS tensor."""
    return versions.mps_available() and versions.torch_is("<2.14")


def overridden_kernels_can_be_called() -> bool:
    """Whether a native kernel stays callable under ours, as it does from torch 2.9."""
    return hasattr(torch.library, "get_kernel")
