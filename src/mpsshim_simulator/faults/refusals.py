"""Kernels that refuse a dtype, a size or a mode."""

from ..versions import LATEST, Version
from .row import Fault


def _refusal(name: str, ops: str, condition: str, message: str, last: Version = LATEST) -> Fault:
    return Fault(name, ops, condition, "RuntimeError", message, last=last)


_AVG_POOL = "_adaptive_avg_pool2d _adaptive_avg_pool2d_backward adaptive_avg_pool2d"
_MAX_POOL = "adaptive_max_pool2d adaptive_max_pool2d_backward"
_CONV = "convolution _convolution convolution_backward"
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
    *(_refusal("int64_unary", op, "int64", _INT64.format(op), last)
      for op, last in (("sigmoid", (2, 7)), ("log1p", (2, 7)), ("atan2", (2, 6)))),
    *(Fault("int64_scan", f"{op} {op}_", "int64", "RuntimeError", _SCAN.format(op), last=(2, 8), macos_below=(13, 3))
      for op in ("cumsum", "cumprod")),
    _refusal("complex_scan", "cumsum cumsum_ cumprod cumprod_", "complex",
             "cumulative ops are not yet supported for complex", last=(2, 11)),
    _refusal("scatter_mean", "scatter_reduce scatter_reduce_", "mean",
             "Scatter reduce mean mode not yet supported in MPS", last=(2, 12)),
)
# fmt: on
