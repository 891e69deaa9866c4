"""Kernels that give wrong values, or an error about something else, for input that they support."""

from functools import partial

from .row import Fault

_MAX_POOL = "adaptive_max_pool2d adaptive_max_pool2d_backward"
_GAMMA = "lgamma lgamma_ digamma digamma_ polygamma polygamma_"
_ACTIVATIONS = "softplus softplus_backward elu _prelu_kernel threshold"
_FILLS = "normal_ uniform_ exponential_ bernoulli_ random_"
_BITWISE = " ".join(f"bitwise_{op} bitwise_{op}_" for op in ("and", "or", "xor", "not"))
_BATCH_NORM_BACKWARD = "native_batch_norm_backward batch_norm_backward"
_PADS = "constant_pad_nd reflection_pad3d replication_pad3d"
_REPLICATE = "replication_pad1d replication_pad2d replication_pad3d"
_VIEW = (
    "view size is not compatible with input tensor's size and stride (at least one dimension "
    "spans across two contiguous subspaces). Use .reshape(...) instead."
)
_DROPOUT = "scaled_dot_product_attention for MPS does not support dropout."
_CROP = "negative padding is not supported in replicate mode on MPS"  # a Mac's wording is not known

# MPSGraph is given a gathered copy of a strided tensor, or from macOS 15 the tensor itself.
_gathering = partial(Fault, macos_below=(15, 0), about_strides=True)
_striding = partial(Fault, macos_from=(15, 0), about_strides=True)

# fmt: off
WRONG_KERNELS = (
    Fault("gamma_strides", _GAMMA, "strided_input", "ignore_strides", last=(2, 11)),
    Fault("sort_strides", "sort", "strided_input", "ignore_strides", last=(2, 12)),
    _gathering("activation_strides", _ACTIVATIONS, "gathered_input", "zeros"),
    _gathering("silu_strides", "silu silu_ silu_backward", "gathered_input", "zeros", last=(2, 5)),
    _gathering("random_fill_strides", _FILLS, "gathered_target", "no_write", last=(2, 9)),
    _striding("bitwise_strides", _BITWISE, "strided_target", "no_write", last=(2, 6)),
    _striding("batch_norm_strides", _BATCH_NORM_BACKWARD, "strided_input", "RuntimeError", _VIEW, last=(2, 13)),
    _gathering("batch_norm_strides", _BATCH_NORM_BACKWARD, "strided_input", "zeros", last=(2, 13)),
    Fault("convolution_gradient_strides", "convolution_backward", "permuted_gradient", "RuntimeError", _VIEW, first=(2, 5), last=(2, 5)),
    _striding("convolution_weight_strides", "convolution _convolution", "strided_weight", "zeros", last=(2, 14)),
    _striding("argmax_strides", "argmax argmin", "without_dim strided_input", "RuntimeError", _VIEW, last=(2, 12)),
    _striding("linear_one_output", "linear_backward", "one_output_feature expanded_gradient", "zeros"),
    _striding("linear_strides", "linear", "strided_weight", "zeros", first=(2, 8), last=(2, 8)),
    _striding("linear_strides", "linear", "strided_input", "zeros", first=(2, 8), last=(2, 8)),
    Fault("layer_norm_dtypes", "native_layer_norm", "other_parameters", "zeros", first=(2, 8), last=(2, 13)),
    Fault("solve_broadcast", "_linalg_solve_ex", "broadcast_right_side", "first_batch_only", first=(2, 7), last=(2, 13)),
    Fault("video_padding", _PADS, "above_rank_4 pads_before_many_elements", "zeros"),
    Fault("negative_replicate_padding", _REPLICATE, "crops", "RuntimeError", _CROP),
    Fault("triangle_nan", "tril tril_ triu triu_", "real_floats", "multiplies_by_mask", last=(2, 7)),
    Fault("adaptive_max_pool", _MAX_POOL, "uneven_shrinking_pool", "zeros", last=(2, 13)),
    Fault("adaptive_max_pool", _MAX_POOL, "growing_pool", "zeros", last=(2, 13)),
    Fault("huge_bmm", "bmm", "huge_product", "zeros"),

    # `copy_` asks about these for a copy to the CPU, and `late_read` is for one from the CPU.
    Fault("download_to_offset", "copy_", "converts_to_an_offset", "overwrites_source", last=(2, 14)),
    Fault("download_strides", "copy_", "same_gappy_strides", "ignore_strides", last=(2, 14)),
    Fault("non_blocking", "copy_", "", "late_read", last=(2, 12)),

    # The conditions of these are in attention.py.
    Fault("attention_strides", "", "", "ignore_strides", first=(2, 8), last=(2, 12)),
    Fault("attention_dropout", "", "", "NotImplementedError", _DROPOUT, first=(2, 13)),
    Fault("attention_ignores_dropout", "", "", "no_dropout", first=(2, 12), last=(2, 12)),
    Fault("attention_derivatives", "", "", "NotImplementedError", first=(2, 5), last=(2, 15)),
    Fault("attention_value_size", "", "", "zeros", first=(2, 5), last=(2, 11)),
    Fault("attention_long_half", "", "", "zeros", first=(2, 8), last=(2, 10)),
)
# fmt: on
