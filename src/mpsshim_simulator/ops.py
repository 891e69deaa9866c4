"""Which ops have an MPS kernel, read from the table that the installed torch ships."""

import re

import torch

from .build import TORCH

# `device.cpp` registers these itself.
_NATIVE = {"empty.memory_format", "empty_strided", "as_strided", "copy_"}
_METADATA = {
    *("view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
    "is_set_to",
}
# Composite on paper, but a macOS build branches into Metal code inside them.
_CONVOLUTIONS = {"convolution", "_convolution", "convolution_backward"}
# Composite on the CPU; they have a kernel where the table says so.
_WHOLE = {"linear", "max_pool2d", "linalg_lu_factor", "linalg_lu_factor.out"}
# Generic, but they ask a per-device table that has no slot for MPS on Linux.
_ASK_A_STUB = ("ldexp.Tensor", "ldexp_", "ldexp.out")
_EXPLICIT = torch._C.DispatchKey.CompositeExplicitAutograd
# Sent to the CPU whatever the fallback variable says, up to this minor release.
_ALWAYS_ON_CPU = {
    "embedding_renorm_": 99,
    "linalg_svd": 13,
    "linalg_svd.U": 13,
    "col2im": 7,
    "upsample_nearest3d.vec": 7,
    "im2col": 5,
    "bitwise_left_shift.Tensor_out": 4,
    "bitwise_right_shift.Tensor_out": 4,
}


def kernels(minor: int) -> dict[str, str]:
    """Each op that a Mac can run, with the kind of kernel that stands in for it."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    runnable = (
        op for op in _listed() - _NATIVE if op in _WHOLE or has_kernel(f"aten::{op}", "CPU")
    )
    return {
        **{op: "compute" for op in _ASK_A_STUB if has_kernel(f"aten::{op}", _EXPLICIT)},
        **dict.fromkeys(runnable, "compute"),
        **dict.fromkeys(_METADATA, "metadata"),
        **dict.fromkeys(_CONVOLUTIONS, "convolution"),
        **{op: "cpu" for op, last in _ALWAYS_ON_CPU.items() if minor <= last},
    }


def _listed() -> set[str]:
    table = TORCH.parent / "torchgen/packaged/ATen/native/native_functions.yaml"
    entries = {e.partition("(")[0]: e for e in table.read_text("utf-8").split("\n- func: ")[1:]}
    mps = re.compile(r"^ +(\w+, )*MPS(, \w+)*:", re.MULTILINE)
    delegate = re.compile(r"structured_delegate: (\S+)")
    direct = {op for op, entry in entries.items() if "MPS" in entry and mps.search(entry)}
    return direct | {
        op for op, entry in entries.items() if (to := delegate.search(entry)) and to[1] in direct
    }
