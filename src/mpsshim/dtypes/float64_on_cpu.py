"""`float64_on_cpu`: the way out for a computation that float32 cannot do."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def float64_on_cpu(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make a function compute in true float64 on the CPU, gradients included.

    Its tensors are moved and widened: arguments, and those it takes from `self` or a closure.
    Tensors among its results return to the device and precision that the inputs had.
    """
    if not callable(function):
        raise TypeError(f"float64_on_cpu decorates a function, not {function!r}")

    @functools.wraps(function)
    def in_float64(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        from mpsshim.dtypes.widening_mode import call_in_float64

        result: Result = call_in_float64(function, args, kwargs)
        return result

    return in_float64
