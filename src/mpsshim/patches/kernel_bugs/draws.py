"""Random fills that can give a value outside their range."""

from typing import Any

import torch

from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs import remedies
from mpsshim.patches.kernel_bugs.remedies import GITHUB, HALVES

# The draws come in steps of 2^-24. A floor far below that would be as bad as zero: `multinomial`
# divides by the draws, and would still pick a token of almost no probability.
_HALF_A_STEP = 2.0**-25


def _above_zero(call: Call) -> Any:
    drawn = remedies.again(call)
    limits = torch.finfo(drawn.dtype)
    return drawn.clamp_min_(max(_HALF_A_STEP / call.named["lambd"], limits.tiny * limits.eps))


def _below_the_bound(call: Call) -> Any:
    """Give the lower bound in place of the upper one, as the CPU does."""
    drawn = remedies.again(call)
    return drawn.masked_fill_(drawn == call.named["to"], call.named["from"])


ROWS = (
    Workaround(
        "exponential_zero",
        "exponential_ can give zero, so that multinomial draws a token of probability zero",
        f"{GITHUB}/issues/192577",
        ops="exponential_",
        remedy=_above_zero,
        torch="==2.13.*",
    ),
    Workaround(
        "uniform_bound",
        "rand and uniform_ can give their upper bound in half precision",
        f"{GITHUB}/issues/197079",
        ops="uniform_",
        when=lambda call: call.named["self"].dtype in HALVES,
        remedy=_below_the_bound,
        torch="<2.15",
    ),
)
