"""Kernels that go wrong on an operand that is not contiguous."""

from functools import partial
from typing import Any

from mpsshim.ops import contiguous
from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs.remedies import GITHUB
from mpsshim.pytorch import operands
from mpsshim.pytorch.mapping import call_on_copies


def _has_strided_operand(call: Call) -> bool:
    """Whether an operand is strided or has an offset: MPSGraph is given a copy of either."""
    return not contiguous.are_plain(call.args, call.kwargs)


def _on_fresh_operands(call: Call) -> Any:
    return call_on_copies(call.function, call.args, call.kwargs, contiguous.fresh, via=call.native)


def _has_strided_target(call: Call) -> bool:
    targets = operands.targets(call.function, call.args, call.kwargs)
    return not all(map(contiguous.is_plain, targets))


_needs_plain = partial(Workaround, when=_has_strided_operand, remedy=_on_fresh_operands)
ROWS = (
    _needs_plain(
        "gamma_strides",
        "gamma functions ignore strides",
        f"{GITHUB}/issues/132605",
        ops="lgamma lgamma_ digamma digamma_ polygamma",
        torch="<2.12",
    ),
    _needs_plain(
        "sort_strides",
        "sort ignores strides",
        f"{GITHUB}/issues/101878",
        ops="sort",
        torch="<2.13",
    ),
    _needs_plain(
        "activation_strides",
        "activations give zeros for permuted or offset input",
        f"{GITHUB}/issues/131736",
        ops="softplus softplus_backward elu elu_ _prelu_kernel threshold threshold_",
        macos_below=(15, 0),
        about_strides=True,
    ),
    _needs_plain(
        "silu_strides",
        "silu is wrong for permuted or offset input",
        f"{GITHUB}/pull/139006",
        ops="silu silu_ silu_backward",
        torch="<2.6",
        macos_below=(15, 0),
        about_strides=True,
    ),
    _needs_plain(
        "random_fill_strides",
        "random fills skip permuted or offset tensors",
        f"{GITHUB}/pull/165267",
        ops="normal_ uniform_ exponential_ bernoulli_ random_",
        when=_has_strided_target,
        torch="<2.10",
        macos_below=(15, 0),
        about_strides=True,
    ),
    _needs_plain(
        "bitwise_strides",
        "bitwise ops are wrong for non-contiguous output",
        f"{GITHUB}/pull/146085",
        ops=" ".join(f"bitwise_{op} bitwise_{op}_" for op in ("and", "or", "xor", "not")),
        torch=">=2.5,<2.7",
        macos_from=(15, 0),
    ),
    _needs_plain(
        "argmax_strides",
        "argmax and argmin without a dim refuse non-contiguous input",
        f"{GITHUB}/issues/160740",
        ops="argmax argmin",
        when=lambda call: call.named["dim"] is None and not call.named["self"].is_contiguous(),
        torch=">=2.5,<2.13",
        macos_from=(15, 0),
    ),
    _needs_plain(
        "convolution_gradient_strides",
        "convolution's backward refuses a non-contiguous gradient",
        f"{GITHUB}/issues/140902",
        ops="convolution_backward",
        when=lambda call: not call.named["grad_output"].is_contiguous(),
        torch="==2.5.*",
    ),
)
