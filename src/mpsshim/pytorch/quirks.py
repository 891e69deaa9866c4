"""What differs between releases of torch and macOS, each named once.

The version ranges of faulty kernels stand in their rows, in `kernel_limits` and `kernel_bugs`.
"""

import contextlib
import functools
import re

import torch

from mpsshim.base import versions
from mpsshim.pytorch import internals

# What `torch.mps` gets wrong as a whole, up to the same release.
THREADS_AND_MEMORY_FIXED_IN = "2.15"


def threads_can_crash() -> bool:
    return versions.torch_is(f"<{THREADS_AND_MEMORY_FIXED_IN}")


def full_gpu_gives_zeros() -> bool:
    """Whether work that fails for lack of memory leaves zeros, where later releases raise."""
    return versions.torch_is(f"<{THREADS_AND_MEMORY_FIXED_IN}")


def may_be_m1_or_m2() -> bool:
    """Whether the chip is one of those, or unknown. To ask creates the Metal device."""
    name = torch.backends.mps.get_name() if versions.torch_is(">=2.9") else ""
    generation = re.match(r"Apple M(\d+)", name)
    return generation is None or int(generation[1]) <= 2


def autocast_supports_mps() -> bool:
    return versions.torch_is(">=2.5")


def is_autocasting() -> bool:
    return autocast_supports_mps() and torch.is_autocast_enabled("mps")


def without_autocast() -> contextlib.AbstractContextManager[object]:
    return torch.autocast("mps", enabled=False) if is_autocasting() else contextlib.nullcontext()


def mps_has_bfloat16() -> bool:
    return versions.macos_at_least(14)


def float8_on_mps() -> dict[str, str]:
    """The float8 dtypes that MPS has: torch's name of each, and that of safetensors."""
    known = (("float8_e4m3fn", "F8_E4M3", ">=2.15"), ("float8_e8m0fnu", "F8_E8M0", ">=2.16"))
    return {name: stored for name, stored, releases in known if versions.torch_is(releases)}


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
