"""The few functions that turn to float64, or fail for it, by a rule of their own."""

from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes import policy
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, operands


def install(edits: Edits) -> None:
    for owner in (torch, Tensor):
        edits.wrap(owner, "float_power", _float_power)
        edits.wrap(owner, "bincount", _bincount)
    edits.wrap(Tensor, "float_power_", _float_power)
    edits.wrap(torch, "norm", _norm)


def _norm(norm: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Name the order: with a dtype, `torch.norm` refuses its default on devices that it omits."""
    try:
        return norm(*args, **kwargs)
    except ValueError as error:
        on_mps = any(t.is_mps for t in operands.tensors((args, kwargs)))
        if not on_mps or "not supported in frobenius norm" not in str(error):
            raise
    return norm(args[0], 2, *args[2:], **kwargs) if args[1:] else norm(*args, **{**kwargs, "p": 2})


def _bincount(bincount: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Convert the weights first, if need be: any but float32 ones are summed in float64."""
    try:
        return bincount(*args, **kwargs)
    except TypeError as error:
        if not policy.is_refusal(error):
            raise
    if "weights" in kwargs:
        return bincount(*args, **{**kwargs, "weights": kwargs["weights"].double()})
    return bincount(args[0], args[1].double(), *args[2:], **kwargs)


def _float_power(power: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Convert the operands first: this is the one op that computes in float64 whatever it is given."""
    with internals.without_torch_function():
        on_mps = any(t.is_mps for t in operands.tensors((args, kwargs)))
    if not on_mps:
        return power(*args, **kwargs)

    def double(t: Tensor) -> Tensor:
        return t.to(operands.MPS, torch.complex128 if t.is_complex() else torch.float64)

    inputs = {key: value for key, value in kwargs.items() if key != "out"}
    plain_args, inputs = operands.map_tensors(double, (args, inputs))
    result = torch.pow(*plain_args, **inputs)
    targets = operands.targets(power, args, kwargs)
    return operands.write(targets[0], result) if targets else result
