"""Kernels that end the process, with the last words that a Mac prints."""

from functools import partial

from ..versions import EARLIEST, LATEST, Version
from .row import Fault

_BATCH_NORM = "native_batch_norm _native_batch_norm_legit _batch_norm_with_update"
_BATCH_NORM_BACKWARD = "native_batch_norm_backward batch_norm_backward"
_NLL_LOSS = "nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward"
_LOSSES = " ".join(f"{loss}_loss {loss}_loss_backward" for loss in ("mse", "smooth_l1", "huber"))
_REPLICATE = "replication_pad1d replication_pad2d replication_pad3d"
_AXIS = "MPSNDArray{}.mm: failed assertion `(null)' Axis = 4. This class only supports axis = 0, 1, 2, 3"
_SCAN, _SORT = _AXIS.format("Scan"), _AXIS.format("Sort")
_TOPK = "On-going issue on MPSGraph topk when ndims() - axis > 4, see issue #154890"
_MINOR = (
    'Assertion failed: (0 <= mpsAxis && mpsAxis < 4 && "Runtime canonicalization must simplify '
    'reduction axes to minor 4 dimensions."), function getKernelAxes'
)
_UNVERIFIED = "; MPSGraphExecutable.mm: failed assertion `original module failed verification'"
_DTYPES = f"error: input types are not broadcast compatible{_UNVERIFIED}"
_CONTRACTING = f"error: 'mps.matmul' op contracting dimensions differ{_UNVERIFIED}"
_ARRAY = "MPSNDArray.mm: failed assertion `[MPSNDArray initWithDevice:descriptor:] Error: {}'"
_BUFFER = "MPSNDArray.mm: failed assertion `Error: buffer is not large enough'"
_SUBRANGE = (
    "MPSNDArray.mm: failed assertion `[MPSNDArrayDescriptor sliceDimension:withSubrange:] error: "
    "subRange.start is not less than length of dimension'"
)
_PASS_FAILED = "MPSGraphExecutable.mm: failed assertion `Error: MLIR pass manager failed'"
_RANGE = "*** Terminating app due to uncaught exception 'NSRangeException'"


def _abort(
    name: str,
    ops: str,
    condition: str,
    message: str,
    first: Version = EARLIEST,
    last: Version = LATEST,
    macos_from: Version = EARLIEST,
) -> Fault:
    return Fault(name, ops, condition, "abort", message, first, last, macos_from)


_from_macos_15 = partial(_abort, macos_from=(15, 0))

# fmt: off
ABORTS = (
    _abort("scan_axis", "cumsum cumsum_ cumprod cumprod_", "far_axis", _SCAN, last=(2, 12)),
    _abort("sort_axis", "sort", "far_axis", _SORT, last=(2, 12)),
    _abort("topk_axis", "topk", "far_axis", _SORT, last=(2, 7)),
    Fault("topk_axis", "topk", "far_axis", "RuntimeError", _TOPK, first=(2, 8), last=(2, 12)),
    _abort("median_axis", "median nanmedian", "far_axis", _SORT, last=(2, 13)),
    _abort("any_all_rank", "any all", "above_rank_4", _MINOR, last=(2, 4)),
    _abort("batch_norm_dtypes", f"{_BATCH_NORM} {_BATCH_NORM_BACKWARD}", "other_parameters", _DTYPES, last=(2, 14)),
    _abort("layer_norm_dtypes", "native_layer_norm_backward", "other_parameters", _DTYPES, last=(2, 13)),
    _abort("mm_dtypes", "mm", "mixed_floats", _DTYPES, last=(2, 6)),
    _abort("bmm_dtypes", "bmm", "mixed_floats", _DTYPES, last=(2, 11)),
    # On a Mac only backward aborts. The CPU's forward kernel, which would stand in, refuses.
    _abort("nll_loss_dtypes", _NLL_LOSS, "other_parameters", _DTYPES, last=(2, 6)),
    _from_macos_15("linear_strides", "linear", "expanded_input", _BUFFER, first=(2, 8), last=(2, 8)),
    _abort("linear_vector_weight", "linear_backward", "vector_weight", _CONTRACTING, last=(2, 14)),
    _from_macos_15("linear_no_features", "linear", "no_input_features", _ARRAY.format("device may not be nil"), first=(2, 8), last=(2, 13)),
    _abort("linear_bfloat16", "linear", "bfloat16_weight strided_weight", _PASS_FAILED, first=(2, 13), last=(2, 13), macos_from=(27, 0)),
    _abort("loss_dtypes", _LOSSES, "other_target", _DTYPES, last=(2, 14)),
    _abort("linear_huge_strides", "linear", "overflowing_strides", _SUBRANGE),
    _abort("batch_norm_3d_strides", _BATCH_NORM, "above_rank_4 strided_input not_channels_last_3d", _RANGE, last=(2, 14)),
    _abort("huge_attention", "_softmax", "huge_input", _ARRAY.format("product of dimension sizes > 2**32")),
    Fault("replicate_padding_past_the_end", _REPLICATE, "crops_a_whole_axis", "segfault", "replicate padding read past the end of its input", last=(2, 14)),
)
# fmt: on
