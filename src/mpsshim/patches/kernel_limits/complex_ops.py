"""Complex ops whose MPS kernel gives a wrong result instead of refusing, so it cannot be tried."""

from typing import Any

import torch
from torch import Tensor

from mpsshim.ops import refusals
from mpsshim.ops.workarounds import Call
from mpsshim.pytorch import internals


def is_complex(call: Call) -> bool:
    """Whether a call on MPS has a complex operand. Subclasses and modes do not see it look."""
    with internals.without_torch_function():
        for value in (*call.args, *call.kwargs.values()):
            if value.is_complex() if isinstance(value, Tensor) else isinstance(value, complex):
                return refusals.is_on_mps(call.args, call.kwargs)
    return False


def spread(call: Call) -> Any:
    """`var`, `std` or their `_mean` forms, from those of the real and the imaginary part."""
    kwargs = {name: value for name, value in call.kwargs.items() if name != "out"}
    x, *rest = call.args or [kwargs.pop("input")]
    real, imaginary = (call.native(part, *rest, **kwargs) for part in (x.real, x.imag))
    if call.name.endswith("_mean"):
        return _combined(call.name, real[0], imaginary[0]), torch.complex(real[1], imaginary[1])
    return call.deliver(_combined(call.name, real, imaginary))


def _combined(name: str, real: Tensor, imaginary: Tensor) -> Tensor:
    if name.startswith("aten::var"):
        return real + imaginary
    # Unlike `hypot`, the norm has a gradient of zero at zero, as `std` has.
    deviation: Tensor = torch.linalg.vector_norm(torch.stack([real, imaginary]), dim=0)
    return deviation


def silu(call: Call) -> Tensor:
    def of(input: Tensor, inplace: bool = False) -> Tensor:
        return input.mul_(input.sigmoid()) if inplace else input * input.sigmoid()

    return of(*call.args, **call.kwargs)
