"""Which ops have an MPS kernel, read from the table that the installed torch ships."""

import functools
import re
from typing import Literal

import torch

from .build import TORCH_FOLDER
from .versions import EARLIEST, LATEST, Version

# The kernels of `csrc/generic_kernels.h`: run the CPU's kernel on the device's memory; change only
# a tensor's metadata; the first, with a limit on the sample size; fall back to the CPU; run code
# that MPS shares with the CPU; `bincount`.
# A "composite" is run as "compute" is, but a Mac needs no kernel for it.
KernelKind = Literal["compute", "metadata", "convolution", "cpu", "shared", "bins", "composite"]

# These have kernels written by hand, in `csrc/native_kernels.h`.
_NATIVE = {"empty.memory_format", "empty_strided", "as_strided", "copy_"}
_METADATA = {
    *("view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
    "is_set_to",
}
_SPARSE_METADATA = {
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "_coalesced_"),
    *(
        "indices",
        "values",
        "_indices",
        "_values",
        "_nnz",
        "sparse_dim",
        "dense_dim",
        "is_coalesced",
    ),
    *("empty.memory_format", "empty_like", "clone", "copy_", "copy_sparse_to_sparse_", "zero_"),
    *("sparse_resize_", "sparse_resize_and_clear_", "zeros.out"),
    *("permute", "unsqueeze", "_sparse_broadcast_to", "view_as_real", "view_as_complex"),
}
# Listed as composite, but a macOS build branches into Metal code inside them.
_CONVOLUTIONS = {"_convolution", "convolution_backward"}
# From these releases on, MPS has the very function that the CPU has.
_SHARED = {"_index_put_impl_": EARLIEST, "multinomial": (2, 13), "multinomial.out": (2, 13)}
# These have no CPU kernel of their own, but get an MPS one in releases whose table lists it.
_COMPOSITE_ON_CPU = {
    "constant_pad_nd",
    "linear",
    "max_pool2d",
    "linalg_lu_factor",
    "linalg_lu_factor.out",
}
# Composites that call a DispatchStub, which has no slot for MPS in a Linux build.
_USE_DISPATCH_STUB = ("ldexp.Tensor", "ldexp_", "ldexp.out")
_EXPLICIT = torch._C.DispatchKey.CompositeExplicitAutograd
# Sent to the CPU whatever the fallback variable says, up to and including this release.
_ALWAYS_ON_CPU = {
    "embedding_renorm_": LATEST,
    "linalg_svd": (2, 13),
    "linalg_svd.U": (2, 13),
    "col2im": (2, 7),
    "upsample_nearest3d.vec": (2, 7),
    "im2col": (2, 5),
    "bitwise_left_shift.Tensor_out": (2, 4),
    "bitwise_right_shift.Tensor_out": (2, 4),
}


def kernels(torch_version: Version) -> dict[str, KernelKind]:
    """Each op that a Mac can run, with the kind of kernel that stands in for it."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    runnable = (
        op
        for op in _ops_listed_for("MPS") - _NATIVE
        if op in _COMPOSITE_ON_CPU or has_kernel(f"aten::{op}", "CPU")
    )
    return {
        **{op: "composite" for op in _USE_DISPATCH_STUB if has_kernel(f"aten::{op}", _EXPLICIT)},
        **dict.fromkeys(runnable, "compute"),
        **dict.fromkeys(_METADATA, "metadata"),
        **dict.fromkeys(_CONVOLUTIONS, "convolution"),
        **{op: "shared" for op, first in _SHARED.items() if torch_version >= first},
        **({"bincount": "bins"} if torch_version <= (2, 7) else {}),
        **{op: "cpu" for op, last in _ALWAYS_ON_CPU.items() if torch_version <= last},
    }


def sparse_kernels() -> dict[str, bool]:
    """Each op that a Mac can run on COO tensors, and whether it computes anything."""
    return {op: op not in _SPARSE_METADATA for op in _ops_listed_for("SparseMPS")}


def _ops_listed_for(key: str) -> set[str]:
    """The ops that `native_functions.yaml` gives a kernel for a key, directly or by delegation."""
    listed = re.compile(rf"^ +(\w+, )*{key}(, \w+)*:", re.MULTILINE)
    direct = {op for op, entry in _table().items() if key in entry and listed.search(entry)}
    if key != "MPS":  # only dense kernels are structured
        return direct
    delegate = re.compile(r"structured_delegate: (\S+)")
    return direct | {
        op for op, entry in _table().items() if (to := delegate.search(entry)) and to[1] in direct
    }


@functools.cache
def _table() -> dict[str, str]:
    path = TORCH_FOLDER.parent / "torchgen/packaged/ATen/native/native_functions.yaml"
    return {e.partition("(")[0]: e for e in path.read_text("utf-8").split("\n- func: ")[1:]}
