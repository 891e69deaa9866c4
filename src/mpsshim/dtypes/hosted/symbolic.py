"""What the policy asks of `exact` while a compiler traces with fake tensors.

Those have no memory, so they can be float64 on `mps` as they are, and are never hosted.
"""

from typing import Any

from torch import Tensor

from mpsshim.dtypes import modes
from mpsshim.dtypes.request import Request
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import compiler, operands
from mpsshim.pytorch.internals import plain_to
from mpsshim.pytorch.operands import MPS, Args, Kwargs

# On each compiled frame that asks MPS for float64, whose dtypes depend on the mode.
mode_guard = compiler.SettingGuard("exact float64", modes.is_exact)


def to_mps(t: Tensor, request: Request, **options: Any) -> Tensor:
    compiler.forget_value(t)
    return plain_to(t, MPS, request.dtype, **options)


def call(function: Function, args: Args, kwargs: Kwargs, request: Request) -> Any:
    for t in operands.tensors((args, kwargs)):
        compiler.forget_value(t)
    return function(*args, **kwargs)


promote = call
