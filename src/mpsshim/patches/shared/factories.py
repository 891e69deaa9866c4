"""Dtype substitution in every function that takes a `dtype`: factories, reductions, softmax.

They call first and repair on failure, so that what MPS accepts is never touched.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ...edits import Edits
from . import conversion, functions
from .damage import checked_cast
from .operands import CPU, MPS, Args, Kwargs, names_mps, tensors
from .substitutes import SUBSTITUTES, convert

# `to` has a wrapper of its own, and a view's dtype reinterprets bytes.
NOT_SUBSTITUTED = {"to", "view", "view_copy"}
_FROM_DATA = {"tensor": "data", "as_tensor": "data", "asarray": "obj", "new_tensor": "data"}
_PYTHON_DTYPES: dict[Any, torch.dtype] = {float: torch.float64, complex: torch.complex128}


def install(edits: Edits) -> None:
    for owner, name in functions.taking("dtype"):
        if name not in NOT_SUBSTITUTED:
            edits.wrap(owner, name, _substituting)


def _substituting(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if ("dtype" in kwargs or "device" in kwargs) and _is_bound_to_fail(args, kwargs):
        result = _repair(function, args, kwargs)
        if result is not None:
            return result
    try:
        result = function(*args, **kwargs)
    except (TypeError, RuntimeError) as error:
        if not conversion.is_refusal(error):
            raise
    else:  # complex128, and anything while compiling, is allocated without complaint
        if not isinstance(result, Tensor):
            return result
        if has_torch_function_unary(result):
            with torch._C.DisableTorchFunction():
                if result.dtype not in SUBSTITUTES or not result.is_mps:
                    return result
        elif result.dtype not in SUBSTITUTES or not result.is_mps:
            return result
    repaired = _repair(function, args, kwargs)
    return function(*args, **kwargs) if repaired is None else repaired  # None: it raises again


def _is_bound_to_fail(args: Args, kwargs: Kwargs) -> bool:
    """An exception costs more than this look, and torch 2.14 does not always raise one."""
    dtype, device = kwargs.get("dtype"), kwargs.get("device")
    data = args[0] if args else None
    with torch._C.DisableTorchFunction():
        if dtype is None and device is not None and isinstance(data, Tensor):
            dtype = data.dtype
        elif dtype is None and device is not None and type(data).__name__ == "ndarray":
            dtype = torch.float64 if args[0].dtype.char == "d" else None
        if type(dtype) is not torch.dtype or dtype not in SUBSTITUTES:
            return False
        from_mps = isinstance(data, Tensor) and data.is_mps
    return from_mps or names_mps(device)


def _repair(function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The result of a call that asks MPS for a dtype that it lacks; None if it does not."""
    name, device = function.__name__, torch.device(kwargs.get("device") or MPS)
    if name in _FROM_DATA:
        return _by_way_of_the_cpu(function, args, kwargs, device)
    asked = _asked(function, args, kwargs)
    if asked not in SUBSTITUTES:
        return None
    is_factory = name in functions.op_names(r" device[=,)]")
    computed = is_factory and name in functions.op_names(r"Scalar (end|s)\b")
    if computed and kwargs.get("out") is None and device.type == "mps":
        return _by_way_of_the_cpu(function, args, {**kwargs, "dtype": asked}, device)
    if device.type != "mps":
        return None
    instead, patch = SUBSTITUTES[asked]
    explicit = _explicit(args, kwargs)
    if any(arg is asked for arg in args):
        args = tuple(instead if arg is asked else arg for arg in args)
    else:
        kwargs = {**kwargs, "dtype": instead}
    if is_factory and "full" in name:
        args, kwargs = _with_narrow_fill(args, kwargs, asked, instead)
    result = function(*args, **kwargs)
    origin = "data" if explicit is None and next(tensors(args), None) is not None else "requested"
    for made in tensors(result):
        conversion.record(patch, asked, made, origin)
    return result


def _explicit(args: Args, kwargs: Kwargs) -> Any:
    dtype = kwargs.get("dtype") or next((a for a in args if type(a) is torch.dtype), None)
    return _PYTHON_DTYPES.get(dtype, dtype)


def _asked(function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The dtype of the result on the CPU; None if it follows from operands that MPS accepts."""
    name = function.__name__
    if (dtype := _explicit(args, kwargs)) is not None:
        return dtype
    if name.endswith("_like") or name.startswith("new_"):
        return next(tensors((args, kwargs))).dtype
    if name not in functions.op_names(r" device[=,)]"):
        return None
    default = torch.get_default_dtype()
    has_complex = any(isinstance(value, complex) for value in (*args, *kwargs.values()))
    return torch.promote_types(default, torch.complex64) if has_complex else default


def _by_way_of_the_cpu(function: Any, args: Args, kwargs: Kwargs, device: torch.device) -> Any:
    """Values that come from outside are made in full precision first, so that damage is seen."""
    name, explicit = function.__name__, _explicit(args, kwargs)
    data = (*args[name == "new_tensor" :], kwargs.get(_FROM_DATA.get(name, "")))[0]
    asked = explicit or (args[0].dtype if name == "new_tensor" else None)
    plain = {key: value for key, value in kwargs.items() if key != "requires_grad"}
    if name in _FROM_DATA and isinstance(data, Tensor):
        source = function(*args, **{**plain, "dtype": data.dtype, "device": data.device})
    else:
        source = function(*args, **{**plain, "dtype": asked, "device": CPU})
    came_with_data = explicit is None and not isinstance(data, (list, float))
    result = convert(source, device, asked, "data" if came_with_data else "requested")
    return result.requires_grad_() if result is not None and kwargs.get("requires_grad") else result


def _with_narrow_fill(
    args: Args, kwargs: Kwargs, asked: torch.dtype, instead: torch.dtype
) -> tuple[Args, Kwargs]:
    def narrow(value: Any) -> Any:
        if not isinstance(value, (int, float, complex)) or torch._guards.active_fake_mode():
            return value
        return checked_cast(torch.tensor(value, dtype=asked, device=CPU), instead).item()

    if "fill_value" in kwargs:
        return args, {**kwargs, "fill_value": narrow(kwargs["fill_value"])}
    return (*args[:-1], narrow(args[-1])), kwargs
