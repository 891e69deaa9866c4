"""Retry a call whose operands promoted to float64 although none on MPS was float64."""

from typing import Any

from torch import Tensor

from mpsshim.dtypes import policy
from mpsshim.patching.proxies import Function


def call_with_promotion_retry(patch: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Make the call, and ask the policy if promotion is what fails."""
    try:
        result = function(*args, **kwargs)
    except (TypeError, RuntimeError) as error:
        if not policy.is_refusal(error):
            raise
        result = policy.promote(function, args, kwargs, patch)
        if result is NotImplemented:
            raise
    # An operator turns MPS's TypeError into NotImplemented.
    if result is NotImplemented and isinstance(args[-1], (Tensor, int, float, complex)):
        return policy.promote(function, args, kwargs, patch)
    return result
