"""Kernels that refuse a dtype, a size or a mode, or take a dtype that they cannot compute in.

Messages and ranges come from torch's macOS wheels and from the record of its Mac tests, in
`torch/testing`. A row with no last release is in the newest wheel that was read for it.
"""

from ..versions import LATEST, Version
from .row import Fault


def _refusal(name: str, ops: str, condition: str, message: str, last: Version = LATEST) -> Fault:
    return Fault(name, ops, condition, "RuntimeError", message, last=last)


_AVG_POOL = "_adaptive_avg_pool2d _adaptive_avg_pool2d_backward adaptive_avg_pool2d"
_MAX_POOL = "adaptive_max_pool2d adaptive_max_pool2d_backward"
_CONV = "_convolution convolution_backward"
_GRID = "grid_sampler_2d"
_SHRINKS_AND_GROWS = (
    "Adaptive pool MPS: Input height and width must both be greater than, or equal to, "
    "or lesser than output height and width"
)
_UNEVEN = (
    "Adaptive pool MPS: {} sizes must be divisible by {} sizes. Non-divisible input sizes are not "
    "implemented on MPS device yet. For now, you can manually transfer tensor to cpu in this case. "
    "Please refer to [this issue](https://github.com/pytorch/pytorch/issues/96056)"
)
_LARGE = "Output channels > 65536 not supported at the MPS device. "
_LARGE_2_5 = _LARGE + (
    "As a temporary fix, you can set the environment variable `PYTORCH_ENABLE_MPS_FALLBACK=1` to "
    "use the CPU as a fallback for this op. WARNING: this will be slower than running natively on MPS."
)
_NON_FLOAT = "MPS device does not support {} for non-float inputs"
_INT64 = "MPS does not support {} op with int64 input"
_SCAN = "MPS does not support {}_out_mps op with int64 input. Support has been added in macOS 13.3"
_NO_SHADER = "Failed to create function state object for: {}"
_LU = "linalg_lu_factor linalg_lu_factor_ex linalg_lu lu_unpack _linalg_det _linalg_slogdet"
_TRIANGULAR = "linalg_solve_triangular triangular_solve"
_ONLY_FLOAT = "linalg.solve.triangular(); Only float is supported!"
_SCATTER = "scatter_reduce scatter_reduce_"
_COMPARISONS = " ".join(f"{op} {op}_" for op in ("lt", "le", "gt", "ge", "eq", "ne"))
_EXTREME = "scatter_reduce(amin/amax) on int64 requires {}"
_COMPLEX_OUTPUT = "{} does not support automatic differentiation for outputs with complex dtype."

# fmt: off
REFUSALS = (
    _refusal("adaptive_avg_pool", _AVG_POOL, "shrinking_and_growing_pool", _SHRINKS_AND_GROWS, last=(2, 15)),
    _refusal("adaptive_avg_pool", _AVG_POOL, "uneven_shrinking_pool", _UNEVEN.format("input", "output"), last=(2, 15)),
    _refusal("adaptive_avg_pool", _AVG_POOL, "uneven_growing_pool", _UNEVEN.format("output", "input"), last=(2, 15)),
    _refusal("opposed_max_pool", _MAX_POOL, "shrinking_and_growing_pool", _SHRINKS_AND_GROWS, last=(2, 15)),
    Fault("large_convolution", _CONV, "large_conv_output", "NotImplementedError", _LARGE, first=(2, 6), macos_below=(15, 1)),
    Fault("large_convolution", _CONV, "large_conv_output", "NotImplementedError", _LARGE_2_5, first=(2, 5), last=(2, 5)),
    Fault("large_convolution", _CONV, "large_conv_output", "zeros", last=(2, 4), macos_below=(15, 1)),
    _refusal("conv_transpose3d", _CONV, "transposed_3d", "ConvTranspose 3D is not supported on MPS", last=(2, 7)),
    _refusal("conv_transpose3d_half", _CONV, "transposed_3d_half",
             "ConvTranspose 3D with BF16 or FP16 types is not supported on MPS"),
    _refusal("grid_sample", _GRID, "border", "MPS: Unsupported Border padding mode", last=(2, 10)),
    _refusal("grid_sample", _GRID, "bicubic", "MPS: Unsupported Bicubic interpolation", last=(2, 10)),
    *(_refusal("integer_matmul", op, "integer", _NON_FLOAT.format(op), last=(2, 6)) for op in ("mm", "bmm")),
    _refusal("integer_matmul", "addmm", "integer", "MPS device does not support addmm for non-float input", last=(2, 8)),
    _refusal("integer_linear", "linear", "integer", _NON_FLOAT.format("linear")),
    _refusal("integer_linear", "linear", "integer_weight", "MPS device does not support linear for non-float weights"),
    _refusal("isin_dtypes", "isin", "two_dtypes", "Expected elements.dtype() == test_elements.dtype() to be true, but got false.", last=(2, 7)),
    *(_refusal("int64_unary", op, "int64", _INT64.format(op), last)
      for op, last in (("sigmoid", (2, 7)), ("log1p", (2, 7)), ("atan2", (2, 6)))),
    *(Fault("int64_scan", f"{op} {op}_", "int64", "RuntimeError", _SCAN.format(op), last=(2, 8), macos_below=(13, 3))
      for op in ("cumsum", "cumprod")),
    _refusal("complex_scan", "cumsum cumsum_ cumprod cumprod_", "complex",
             "cumulative ops are not yet supported for complex", last=(2, 11)),
    _refusal("scatter_mean", "scatter_reduce scatter_reduce_", "mean",
             "Scatter reduce mean mode not yet supported in MPS", last=(2, 12)),

    _refusal("integer_addr", "addr", "integer", "MPS device does not support addr for non-float input", last=(2, 15)),
    _refusal("integer_addbmm", "addbmm addbmm_ baddbmm baddbmm_", "integer", _NON_FLOAT.format("addbmm or baddbmm"), last=(2, 10)),
    _refusal("integer_convolution", _CONV, "integer", "Convolution is supported only for Floating types"),
    _refusal("int64_dot", "dot", "int64", "MPS: dot op doesn't support int64 input", last=(2, 7)),
    Fault("int64_dot", "dot", "int64", "RuntimeError", "MPS: dot op doesn't support int64 input on MacOS13",
          first=(2, 8), last=(2, 8), macos_below=(14, 0)),
    _refusal("int64_index_add", "index_add index_add_", "int64", "index_add(): Expected non int64 dtype for source.", last=(2, 8)),
    _refusal("int64_index_reduce", "index_reduce index_reduce_", "int64", "index_reduce for MPS does not support torch.long dtype"),
    _refusal("integer_scatter", _SCATTER, "int64 amin_or_amax", "not supported for torch.int64", last=(2, 12)),
    Fault("integer_scatter", _SCATTER, "int32 amin_or_amax", "RuntimeError", "torch.int32 is only supported on MacOS15+",
          last=(2, 12), macos_below=(15, 0)),
    Fault("integer_scatter", _SCATTER, "int64 amin_or_amax non_contiguous_self", "RuntimeError", _EXTREME.format("contiguous self"), first=(2, 13)),
    Fault("old_macos_scatter", _SCATTER, "int64 amin_or_amax", "RuntimeError", _EXTREME.format("macOS 15 or newer"),
          first=(2, 13), macos_below=(15, 0)),
    _refusal("old_macos_scatter", _SCATTER, "int64 amin_or_amax", "not supported for torch.int64", last=(2, 12)),
    _refusal("nearest_grid_sample_3d", "grid_sampler_3d", "nearest", "grid_sampler_3d: Unsupported Nearest interpolation", last=(2, 12)),
    Fault("lstm_projection", "", "", "RuntimeError", "LSTM with projections is not currently supported with MPS."),  # see lstm.py

    _refusal("complex_lu", _LU, "complex", "linalg.lu_factor(): MPS doesn't support complex types.", last=(2, 14)),
    _refusal("complex_solve", "_linalg_solve_ex", "complex", "linalg.lu_factor(): MPS only supports floats.", last=(2, 14)),
    _refusal("complex_solve", "linalg_lu_solve", "complex", "linalg.lu_solve(): MPS only supports float32.", last=(2, 14)),
    _refusal("complex_inverse", "linalg_inv_ex", "complex", "linalg_inv: not supported for complex types yet!"),
    _refusal("complex_inverse", "cholesky_inverse", "complex", "cholesky_inverse: MPS only supports float type!"),
    Fault("complex_triangular", f"{_TRIANGULAR} _cholesky_solve_helper", "complex", "RuntimeError", _ONLY_FLOAT, first=(2, 10), last=(2, 14)),
    _refusal("complex_qr", "linalg_qr", "complex", "linalg_qr: MPS currently supports float32 only"),
    _refusal("complex_factor", "addmm addmm_ addr", "complex_factor", "value cannot be converted to type double without overflow", last=(2, 14)),
    *(_refusal("complex_scatter", ops, "complex", f"{op}(): Yet not supported for complex", last=(2, 11))
      for op, ops in (("scatter", f"scatter scatter_ scatter_add scatter_add_ {_SCATTER}"), ("gather", "gather"))),
    _refusal("complex_shaders", "renorm renorm_", "complex", _NO_SHADER.format("renorm_float2")),
    _refusal("complex_shaders", "col2im", "complex", _NO_SHADER.format("col2im_kernel_float2")),
    # The record gives no message for these, so it is inferred: a Metal kernel lacks the dtype.
    _refusal("complex_shaders", "silu silu_", "complex", _NO_SHADER.format("silu_dense_float2_float2")),
    Fault("integer_scatter", _SCATTER, "int64 prod", "RuntimeError", _NO_SHADER.format("scatter_reduce_prod_long"), first=(2, 13)),
    *(_refusal("uint8_resize", op, "uint8", _NO_SHADER.format(f"{op.lstrip('_')}_uchar"))
      for op in ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")),
    # These have no check of the dtype; zeros stand for their wrong values. A Mac's complex variance
    # is itself complex, which autograd refuses.
    Fault("complex_triangular", _TRIANGULAR, "complex", "zeros", last=(2, 9)),
    Fault("complex_cholesky", "cholesky linalg_cholesky_ex", "complex", "zeros", last=(2, 13)),
    Fault("complex_power", "pow pow_", "complex_tensor_exponent", "zeros", last=(2, 14)),
    *(_refusal("complex_variance", f"{op} {op}_mean", "complex records_gradient", _COMPLEX_OUTPUT.format(op), last=(2, 14))
      for op in ("var", "std")),
    Fault("complex_variance", "var std var_mean std_mean", "complex", "zeros", last=(2, 14)),
)
# fmt: on

# The kernel's name is built from the common dtype, although the result is bool.
PROMOTIONS = (
    Fault("float64_comparison", _COMPARISONS, "promotes_to_float64", "RuntimeError", "Undefined type Double", first=(2, 13)),
)  # fmt: skip
