"""Any float64 or complex128 asked of MPS becomes float32 or complex64.

Without it: "Cannot convert a MPS Tensor to float64 dtype", in every torch release.
Reported in https://github.com/pytorch/pytorch/issues/79019 and in most libraries that use NumPy.
"""

from typing import Any

import torch
from torch import Tensor

from ...edits import Edits
from ..shared import conversion, operands, substitution
from . import backward, default_dtype, torchscript


def apply(edits: Edits) -> None:
    substitution.substitute(edits, conversion.NARROW)
    backward.install(edits)
    default_dtype.install(edits)
    torchscript.install(edits)
    for owner, name in ((torch, "float_power"), (Tensor, "float_power"), (Tensor, "float_power_")):
        edits.wrap(owner, name, _float_power)
    edits.wrap(torch, "norm", _norm)


def probe() -> None:
    x = torch.tensor([0.5, 2.0], dtype=torch.float64).to("mps")
    assert x.double().to("cpu", torch.float64).tolist() == [0.5, 2.0]


def _norm(norm: Any, /, *args: Any, **kwargs: Any) -> Any:
    """On devices that it does not list, `torch.norm` refuses a dtype with its default order."""
    try:
        return norm(*args, **kwargs)
    except ValueError as error:
        on_mps = any(t.is_mps for t in operands.tensors((args, kwargs)))
        if not on_mps or "not supported in frobenius norm" not in str(error):
            raise
    return norm(args[0], 2, *args[2:], **kwargs) if args[1:] else norm(*args, **{**kwargs, "p": 2})


def _float_power(power: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The one op that computes in float64 whatever it is given."""
    with torch._C.DisableTorchFunction():
        on_mps = any(t.is_mps for t in operands.tensors((args, kwargs)))
    if not on_mps:
        return power(*args, **kwargs)

    def inexact(t: Tensor) -> Tensor:
        return t.to(torch.complex64 if t.is_complex() else torch.float32)

    inputs = {key: value for key, value in kwargs.items() if key != "out"}
    plain_args, inputs = operands.map_tensors(inexact, (args, inputs))
    result = torch.pow(*plain_args, **inputs)
    conversion.record("narrow_float64", conversion.WIDE[result.dtype], result, "requested")
    targets = operands.targets(power, args, kwargs)
    return operands.write(targets[0], result) if targets else result
