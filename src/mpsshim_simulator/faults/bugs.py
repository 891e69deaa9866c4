"""Kernels that go wrong on input that they claim to support."""

from .row import Fault

_MAX_POOL = "adaptive_max_pool2d adaptive_max_pool2d_backward"
_GAMMA = "lgamma lgamma_ digamma digamma_ polygamma polygamma_"
_ACTIVATIONS = "softplus softplus_backward elu _prelu_kernel threshold"
_FILLS = "normal_ uniform_ exponential_ bernoulli_ random_"
_BITWISE = " ".join(f"bitwise_{op} bitwise_{op}_" for op in ("and", "or", "xor", "not"))

# fmt: off
BUGS = (
    Fault("gamma_strides", _GAMMA, "strided_input", "ignore_strides", last=(2, 11)),
    Fault("sort_strides", "sort", "strided_input", "ignore_strides", first=(2, 10)),
    Fault("activation_strides", _ACTIVATIONS, "strided_input", "zeros", macos_below=(15, 0)),
    Fault("silu_strides", "silu silu_ silu_backward", "strided_input", "zeros", last=(2, 5), macos_below=(15, 0)),
    Fault("random_fill_strides", _FILLS, "strided_target", "no_write", last=(2, 9), macos_below=(15, 0)),
    Fault("bitwise_strides", _BITWISE, "strided_target", "no_write", first=(2, 5), last=(2, 6), macos_from=(15, 0)),
    Fault("adaptive_max_pool", _MAX_POOL, "uneven_shrinking_pool", "zeros", last=(2, 13)),
    Fault("adaptive_max_pool", _MAX_POOL, "growing_pool", "zeros", last=(2, 13)),
    Fault("non_blocking", "copy_", "", "late_read"),
    Fault("attention_strides", "", "", "ignore_strides", first=(2, 8), last=(2, 11)),  # see python_side.py
)
# fmt: on
