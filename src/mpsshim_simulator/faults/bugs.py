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
_PRODUCTS = "mm addmm addmm_ linear linear_backward"
_BATCHED_SUMS = "baddbmm baddbmm_ addbmm addbmm_"
_PIPELINE = "Failed to created pipeline state object, error: Error Domain=AGXMetal13_3 Code=2"
_VIEW = (
    "view size is not compatible with input tensor's size and stride (at least one dimension "
    "spans across two contiguous subspaces). Use .reshape(...) instead."
)
_DROPOUT = "scaled_dot_product_attention for MPS does not support dropout."
_CROP = "negative padding is not supported in replicate mode on MPS"  # a Mac's wording is not known

# MPSGraph is given a gathered copy of a strided tensor, or from macOS 15 the tensor itself.
_gathering = partial(Fault, macos_below=(15, 0), about_strides=True)
_striding = partial(Fault, macos_from=(15, 0), about_strides=True)
_sometimes = partial(Fault, sometimes=True)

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
    _striding("convolution_weight_strides", "_convolution", "strided_weight not_channels_last_weight", "zeros", last=(2, 7)),
    _striding("convolution_weight_strides", "_convolution", "strided_weight", "zeros", first=(2, 8), last=(2, 13)),
    _striding("argmax_strides", "argmax argmin", "without_dim strided_input", "RuntimeError", _VIEW, last=(2, 12)),
    _striding("linear_one_output", "linear_backward", "one_output_feature expanded_gradient", "zeros"),
    _striding("linear_strides", "linear", "strided_weight", "zeros", first=(2, 8), last=(2, 8)),
    _striding("linear_strides", "linear", "strided_input", "zeros", first=(2, 8), last=(2, 8)),
    Fault("layer_norm_dtypes", "native_layer_norm", "other_parameters", "zeros", first=(2, 8), last=(2, 13)),
    Fault("solve_broadcast", "_linalg_solve_ex", "broadcast_right_side", "first_batch_only", first=(2, 7), last=(2, 13)),
    Fault("video_padding", _PADS, "above_rank_4 pads_before_many_elements", "zeros", last=(2, 14)),
    Fault("negative_replicate_padding", _REPLICATE, "crops", "RuntimeError", _CROP, last=(2, 14)),
    Fault("triangle_nan", "tril tril_", "real_floats", "multiplies_by_mask", last=(2, 6)),
    Fault("triangle_nan", "triu triu_", "real_floats", "multiplies_by_mask", last=(2, 4)),
    Fault("adaptive_max_pool", _MAX_POOL, "uneven_shrinking_pool", "zeros", last=(2, 13)),
    Fault("adaptive_max_pool", _MAX_POOL, "growing_pool", "zeros", last=(2, 13)),
    Fault("huge_bmm", "bmm", "huge_product", "zeros"),
    _sometimes("long_product", _PRODUCTS, "long_sum", "too_large", first=(2, 7), last=(2, 13)),
    _sometimes("long_product", _PRODUCTS, "sum_of_32767", "too_large", first=(2, 14)),
    _sometimes("long_batched_product", f"bmm {_BATCHED_SUMS}", "long_sum", "too_large", first=(2, 7)),
    Fault("baddbmm_zero_beta", _BATCHED_SUMS, "zero_beta", "reads_ignored_input", last=(2, 13)),
    Fault("complex_zero_beta", _BATCHED_SUMS, "zero_beta complex", "reads_ignored_input", first=(2, 14), last=(2, 14)),
    _striding("linear_many_batches", "linear", "with_bias over_65536_batches", "zeros", first=(2, 12), last=(2, 13)),
    _sometimes("linear_one_row", "linear", "with_bias batches_of_one_row", "drops_bias", last=(2, 13), macos_from=(26, 0), macos_below=(27, 0)),
    Fault("layer_norm_variance", "native_layer_norm", "", "loses_small_variance", first=(2, 8), last=(2, 13)),
    Fault("large_filter", "_convolution", "large_filter", "zeros", last=(2, 13)),
    _sometimes("conv3d", "_convolution", "plain_3d", "zeros", first=(2, 14), macos_from=(26, 0), macos_below=(26, 3)),
    Fault("convolution_batch", "convolution_backward", "weight_gradient_of_65536", "zeros"),
    Fault("long_reflection", "reflection_pad1d_backward", "past_65536_in_length", "zeros", last=(2, 14)),
    _sometimes("long_variance", "var std var_mean std_mean", "real_floats long_reduction", "too_large", last=(2, 14), macos_from=(27, 0)),
    _sometimes("svd", "_linalg_svd linalg_lstsq", "over_8191_elements", "RuntimeError", _PIPELINE, first=(2, 14), last=(2, 14)),
    _sometimes("exponential_zero", "exponential_", "", "draws_zero", first=(2, 13), last=(2, 13)),
    Fault("uniform_bound", "uniform_", "half_floats", "draws_upper_bound", last=(2, 14)),
    Fault("lstm_dropout", "", "", "no_dropout", last=(2, 13)),  # see lstm.py

    # `copy_` asks about these for a copy to the CPU, and `late_read` is for one from the CPU.
    Fault("download_to_offset", "copy_", "converts_to_an_offset", "overwrites_source", last=(2, 13)),
    Fault("download_strides", "copy_", "same_gappy_strides", "ignore_strides", last=(2, 13)),
    Fault("non_blocking", "copy_", "", "late_read", last=(2, 12)),

    # The conditions of these are in attention.py.
    Fault("attention_strides", "", "", "ignore_strides", first=(2, 8), last=(2, 12)),
    Fault("attention_dropout", "", "", "NotImplementedError", _DROPOUT, first=(2, 13), last=(2, 15)),
    Fault("attention_ignores_dropout", "", "", "no_dropout", first=(2, 12), last=(2, 12)),
    Fault("attention_derivatives", "", "", "NotImplementedError", first=(2, 5), last=(2, 15)),
    Fault("attention_value_size", "", "", "zeros", first=(2, 5), last=(2, 11)),
    Fault("attention_long_half", "", "", "zeros", first=(2, 8), last=(2, 10)),
    Fault("attention_causal_half", "", "", "wrong_mask", first=(2, 5), last=(2, 12)),
    _sometimes("attention_masked_rows", "", "", "nan", first=(2, 5)),
)
# fmt: on
