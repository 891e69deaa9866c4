"""Keep hosted tensors hosted inside `torch.func`'s transforms.

A transform wraps and unwraps its tensors in C++, which gives results without a class.
"""

from typing import Any

from torch import Tensor

from mpsshim.dtypes.hosted.tensor import Hosted, host
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import functorch, internals, operands


def install(edits: Edits) -> None:
    internals.require(functorch.PART)
    for owner, name in functorch.WRAPS_AND_UNWRAPS:
        edits.wrap(owner, name, keep_hosted)
    edits.wrap(*functorch.UNWRAP_DEAD, _keep_each_hosted)


def keep_hosted(rewrap: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    result = rewrap(t, *args, **kwargs)
    return operands.map_tensors(host, result) if isinstance(t, Hosted) else result


def _keep_each_hosted(unwrap: Function, given: operands.Args, /) -> operands.Args:
    pairs = zip(given, unwrap(given), strict=True)
    return tuple(host(new) if isinstance(old, Hosted) else new for old, new in pairs)
