"""Ops known to give NaNs or wrong values on MPS without an error.

Each row links its report. The last affected release is inferred from the date of the fix.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpsshim.ops import pooling, workarounds
from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs import non_blocking
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import internals, mapping, operands

_GITHUB = "https://github.com/pytorch/pytorch"


def _strided(call: Call) -> bool:
    return not all(t.is_contiguous() for t in operands.tensors((call.args, call.kwargs)))


def _strided_target(call: Call) -> bool:
    targets = operands.targets(call.function, call.args, call.kwargs)
    return not all(t.is_contiguous() for t in targets)


def _strided_wide_heads(call: Call) -> bool:
    found = list(operands.tensors((call.args, call.kwargs)))[:3]
    if torch.overrides.has_torch_function(found) or not all(t.is_mps for t in found):
        return False
    return any(t.dim() > 1 and t.size(-1) >= 64 and not t.is_contiguous() for t in found)


def _contiguous(call: Call) -> Any:
    """Give the kernel contiguous tensors, and copy back those that it wrote."""
    return mapping.call_on_copies(
        call.function, call.args, call.kwargs, Tensor.contiguous, via=call.native
    )


def _not_a_divisor(call: Call) -> bool:
    return any(out > 0 and n % out for n, out in pooling.sides(call.named))


ROWS = (
    Workaround(
        "gamma functions ignore strides",
        f"{_GITHUB}/issues/132605",
        ops="lgamma lgamma_ digamma digamma_ polygamma",
        when=_strided,
        remedy=_contiguous,
        torch="<2.12",
    ),
    Workaround(
        "sort ignores strides",
        f"{_GITHUB}/issues/175187",
        ops="sort",
        when=_strided,
        remedy=_contiguous,
        torch=">=2.10",
    ),
    Workaround(
        "activations give zeros for permuted input",
        f"{_GITHUB}/issues/131736",
        ops="softplus softplus_backward elu elu_ _prelu_kernel threshold threshold_",
        when=_strided,
        remedy=_contiguous,
        macos_below=(15, 0),
    ),
    Workaround(
        "silu is wrong for non-contiguous input",
        f"{_GITHUB}/pull/139006",
        ops="silu silu_ silu_backward",
        when=_strided,
        remedy=_contiguous,
        torch="<2.6",
        macos_below=(15, 0),
    ),
    Workaround(
        "random fills skip non-contiguous tensors",
        f"{_GITHUB}/pull/165267",
        ops="normal_ uniform_ exponential_ bernoulli_ random_",
        when=_strided_target,
        remedy=_contiguous,
        torch="<2.10",
        macos_below=(15, 0),
    ),
    Workaround(
        "bitwise ops are wrong for non-contiguous output",
        f"{_GITHUB}/pull/146085",
        ops=" ".join(f"bitwise_{op} bitwise_{op}_" for op in ("and", "or", "xor", "not")),
        when=_strided,
        remedy=_contiguous,
        torch=">=2.5,<2.7",
        macos_from=(15, 0),
    ),
    Workaround(
        "attention is wrong for non-contiguous inputs",
        f"{_GITHUB}/issues/181133",
        functions="nn.functional.scaled_dot_product_attention",
        when=_strided_wide_heads,
        remedy=_contiguous,
        torch=">=2.8,<2.13",
    ),
    Workaround(
        "adaptive max pooling uses a fixed window",
        f"{_GITHUB}/issues/190064",
        ops="adaptive_max_pool2d adaptive_max_pool2d_backward",
        when=_not_a_divisor,
        torch="<2.14",
    ),
)
# For the docs only: the fix is in the `Tensor.to` wrapper, to spare a second one.
NON_BLOCKING = Workaround(
    non_blocking.FAULT,
    f"{_GITHUB}/issues/189690",
    functions="Tensor.to Tensor.copy_",
)


def apply(edits: Edits) -> None:
    workarounds.install(edits, ROWS)
    internals.optional(edits, "conversions", non_blocking.install)


def probe() -> None:
    x = torch.linspace(1, 3, 6).reshape(2, 3)
    for function in (torch.lgamma, F.softplus, lambda t: t.sort(0, descending=True).values):
        torch.testing.assert_close(function(x.to("mps").t()).cpu(), function(x.t()))
    moved = [torch.full((64,), float(i)).to("mps", non_blocking=True) for i in range(6)]
    assert torch.stack(moved).mean(1).tolist() == [0, 1, 2, 3, 4, 5]
