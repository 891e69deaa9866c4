"""Retry a call whose operands promoted to float64 although none on MPS was float64."""

from typing import Any

from torch import Tensor

from mpsshim.dtypes import policy
from mpsshim.dtypes.hosted.tensor import Hosted
from mpsshim.patching.proxies import Function
from mpsshim.pytorch.internals import without_torch_function
from mpsshim.pytorch.operands import Args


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
    if result is NotImplemented and _may_be_refused(args):
        return policy.promote(function, args, kwargs, patch)
    return result


def _may_be_refused(args: Args) -> bool:
    """Whether MPS can be why an operator gave up. A subclass that declined is not asked again."""
    if not isinstance(args[-1], (Tensor, int, float, complex)):
        return False
    with without_torch_function():
        return any(isinstance(a, Hosted) or (isinstance(a, Tensor) and a.is_mps) for a in args)
