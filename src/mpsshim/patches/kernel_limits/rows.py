"""The refusals: first those that are recognised before the call, then those repaired after it.

The version ranges were read from torch's macOS wheels.
"""

import dataclasses
from functools import partial
from typing import Any

from mpsshim.ops import decompositions, lstm, pooling
from mpsshim.ops.workarounds import Call, Workaround, functions_named
from mpsshim.patches.kernel_limits import complex_ops, convolutions
from mpsshim.patches.kernel_limits.convolutions import MAX_OUTPUT_SIDE, Convolution
from mpsshim.pytorch import internals

_ISSUES = "https://github.com/pytorch/pytorch/issues"
_PULLS = "https://github.com/pytorch/pytorch/pull"
_SOURCE = "https://github.com/pytorch/pytorch/blob/{}/aten/src/ATen/native/mps/operations/{}.mm"
_RECORD = "https://github.com/pytorch/pytorch/blob/{}/torch/testing/_internal/common_mps.py"


def _one_side_grows_one_shrinks(call: Call) -> bool:
    changes = [out - n for n, out in pooling.sides(call.named)]
    return min(changes) < 0 < max(changes)


def _uneven(call: Call) -> bool:
    sides = pooling.sides(call.named)
    valid = call.named["self"].dim() in (3, 4) and all(n > 0 and out > 0 for n, out in sides)
    return valid and (
        _one_side_grows_one_shrinks(call) or any(n % out and out % n for n, out in sides)
    )


def _pool(call: Call) -> Any:
    named = call.named
    if "output_size" in named:
        return call.deliver(pooling.adaptive_average(named["self"], named["output_size"]))
    return call.deliver(pooling.adaptive_average_backward(named["grad_output"], named["self"], 2))


def _convolve(call: Call) -> Any:
    backward = "grad_output" in call.named
    return (convolutions.backward if backward else convolutions.forward)(call.named)


def _decomposed(call: Call) -> Any:
    decomposition: Any = decompositions.find(call.function)
    return decomposition(*call.args)


_rewritten = partial(Workaround, ops="_convolution convolution_backward", remedy=_convolve)
_LARGE_OUTPUT = _rewritten(
    "large_convolution",
    "convolution output over 65536",
    f"{_ISSUES}/129207",
    when=lambda call: max(Convolution.of(call.named).output_size()) > MAX_OUTPUT_SIDE,
)
_GRID_SAMPLE = Workaround(
    "grid_sample",
    "border or bicubic grid_sample",
    _SOURCE.format("v2.10.0", "GridSampler"),
    ops="grid_sampler_2d",
    when=lambda call: call.named["padding_mode"] == 1 or call.named["interpolation_mode"] == 2,
    remedy=_decomposed if internals.has("decompositions") else None,
    torch="<2.11",
)
_when_complex = partial(Workaround, when=complex_ops.is_complex)
_retried = partial(Workaround, retried=True)
_INT64_DOT = _retried("int64_dot", "int64 dot", _RECORD.format("v2.8.0"), ops="dot")
_INTEGER_CONVOLUTION = _retried(
    "integer_convolution",
    "integer convolution",
    _SOURCE.format("v2.13.0", "Convolution"),
    ops="_convolution convolution_backward",
)
_CONVOLUTIONS = "convolution " + " ".join(f"conv{n}d conv_transpose{n}d" for n in (1, 2, 3))
ROWS = (
    Workaround(
        "adaptive_avg_pool",
        "uneven adaptive average pooling",
        f"{_ISSUES}/96056",
        ops="_adaptive_avg_pool2d _adaptive_avg_pool2d_backward adaptive_avg_pool2d",
        when=_uneven,
        remedy=_pool,
        torch="<2.16",
    ),
    Workaround(
        "opposed_max_pool",
        "adaptive max pooling where one side grows and one shrinks",
        _SOURCE.format("v2.13.0", "AdaptivePooling"),
        ops="adaptive_max_pool2d adaptive_max_pool2d_backward",
        when=_one_side_grows_one_shrinks,
        torch="<2.16",
    ),
    dataclasses.replace(_LARGE_OUTPUT, torch="!=2.5.*", macos_below=(15, 1)),
    dataclasses.replace(_LARGE_OUTPUT, torch="==2.5.*"),
    _rewritten(
        "huge_convolution",
        "convolution sample over 2^31-1 elements",
        "https://github.com/pytorch/pytorch/blob/v2.13.0/aten/src/ATen/native/Convolution.cpp",
        ops="convolution_overrideable convolution_backward_overrideable",
    ),
    _rewritten(
        "conv_transpose3d conv_transpose3d_half",
        "3-D transposed convolution",
        _SOURCE.format("v2.7.0", "Convolution"),
        when=lambda call: call.named["transposed"] and call.named["weight"].dim() == 5,
        torch="<2.8",
    ),
    _rewritten(
        "conv_transpose3d_half",
        "3-D transposed convolution in half precision",
        _SOURCE.format("v2.13.0", "Convolution"),
        ops="conv_transpose3d",
        when=lambda call: call.named["input"].element_size() == 2,
        torch=">=2.8",
    ),
    _GRID_SAMPLE,
    dataclasses.replace(_GRID_SAMPLE, ops="grid_sampler_2d_backward", remedy=None),
    _when_complex(
        "complex_cholesky",
        "complex Cholesky",
        f"{_PULLS}/191836",
        ops="linalg_cholesky_ex",
        functions=functions_named("cholesky"),
        torch="<2.14",
    ),
    _when_complex(
        "complex_triangular",
        "complex triangular solve",
        _SOURCE.format("v2.9.0", "LinearAlgebra"),
        ops="linalg_solve_triangular triangular_solve",
        torch="<2.10",
    ),
    _when_complex(
        "complex_variance",
        "complex variance",
        f"{_PULLS}/195344",
        functions=functions_named("var", "std", "var_mean", "std_mean"),
        remedy=complex_ops.spread,
        torch="<2.15",
    ),
    _when_complex(
        "complex_power",
        "complex power",
        f"{_ISSUES}/146338",
        functions=functions_named("pow") + " Tensor.__pow__ Tensor.__rpow__ Tensor.__ipow__",
        torch="<2.15",
    ),
    _when_complex(
        "complex_shaders",
        "complex silu",
        _RECORD.format("v2.13.0"),
        functions="nn.functional.silu",
        remedy=complex_ops.silu,
    ),
    Workaround(
        "lstm_projection",
        "LSTM with projections",
        _SOURCE.format("v2.13.0", "RnnOps"),
        ops="lstm.input",
        when=lstm.has_projections,
        remedy=lstm.as_packed,
        above_autograd=True,
    ),
    _retried(
        "complex_lu complex_solve complex_inverse complex_triangular complex_qr",
        "complex linear algebra",
        f"{_ISSUES}/187107",
        ops="cholesky cholesky_inverse cholesky_solve _cholesky_solve_helper linalg_cholesky_ex "
        "linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_lu_solve lu_unpack linalg_inv_ex "
        "_linalg_solve_ex _linalg_det _linalg_slogdet linalg_solve_triangular triangular_solve "
        "linalg_qr linalg_householder_product",
    ),
    dataclasses.replace(_INTEGER_CONVOLUTION, torch="<2.15"),
    # Nothing else needs a kernel on convolutions there, and a wrapper costs less.
    dataclasses.replace(_INTEGER_CONVOLUTION, torch=">=2.15", ops="", functions=_CONVOLUTIONS),
    _retried(
        "complex_scatter",
        "complex scatter and gather",
        f"{_PULLS}/177794",
        ops="gather scatter scatter_ scatter_add scatter_add_",
        torch="<2.12",
    ),
    _retried(
        "integer_addr int64_index_reduce integer_scatter old_macos_scatter scatter_mean "
        "nearest_grid_sample_3d uint8_resize complex_shaders",
        "integer or complex input, or a mode, that the kernel lacks",
        _RECORD.format("v2.13.0"),
        ops="addr renorm renorm_ im2col col2im index_reduce index_reduce_ scatter_reduce "
        "scatter_reduce_ nanmedian nansum grid_sampler_3d upsample_bicubic2d "
        "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
    ),
    _retried(
        "argmax_strides batch_norm_strides",
        "a layout that the kernel cannot view",
        f"{_ISSUES}/160740",
        ops="argmax argmin native_batch_norm_backward",
        torch="<2.14",
    ),
    dataclasses.replace(_INT64_DOT, torch="<2.8"),
    dataclasses.replace(_INT64_DOT, torch="==2.8.*", macos_below=(14, 0)),
    _retried(
        "integer_linear integer_matmul complex_factor",
        "integer or complex linear and addmm",
        _RECORD.format("v2.13.0"),
        functions="nn.functional.linear " + functions_named("addmm"),
    ),
    _retried(
        "integer_matmul",
        "integer matrix product",
        _SOURCE.format("v2.6.0", "LinearAlgebra"),
        functions=functions_named("matmul", "mm", "bmm", "mv", "addmv")
        + " Tensor.__matmul__ einsum tensordot",
        torch="<2.7",
    ),
    _retried(
        "integer_addbmm",
        "integer addbmm and baddbmm",
        _RECORD.format("v2.10.0"),
        functions=functions_named("addbmm", "baddbmm"),
        torch="<2.11",
    ),
    _retried(
        "int64_index_add",
        "int64 index_add",
        _RECORD.format("v2.8.0"),
        functions=functions_named("index_add"),
        torch="<2.9",
    ),
    _retried(
        "int64_index_add",
        "int64 index_add in the backward of embedding_bag",
        "https://github.com/pytorch/pytorch/blob/v2.4.1/aten/src/ATen/native/EmbeddingBag.cpp",
        ops="index_add_",
        torch="<2.5",
    ),
    _retried(
        "isin_dtypes",
        "isin of two dtypes",
        _SOURCE.format("v2.5.1", "TensorCompare"),
        ops="isin.Tensor_Tensor isin.Tensor_Tensor_out",
        torch="<2.8",
    ),
    _retried(
        "int64_unary",
        "int64 input",
        _SOURCE.format("v2.6.0", "UnaryOps"),
        functions=functions_named("sigmoid", "log1p", "atan2"),
        torch="<2.8",
    ),
    _retried(
        "int64_scan complex_scan",
        "cumulative sum or product of complex numbers, or of int64 before macOS 13.3",
        _SOURCE.format("v2.8.0", "UnaryOps"),
        functions=functions_named("cumsum", "cumprod"),
        torch="<2.12",
    ),
)
