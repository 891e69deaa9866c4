"""Wrap every function that takes a `dtype`: factories, reductions, softmax.

They call first and ask the policy on failure, so that what MPS accepts is never touched.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from mpsshim.dtypes import policy, scalars
from mpsshim.dtypes.hosted.tensor import Hosted, is_hosted
from mpsshim.dtypes.policy import CLAIMED
from mpsshim.dtypes.request import DOUBLES
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import schemas, signatures
from mpsshim.pytorch.internals import without_torch_function
from mpsshim.pytorch.operands import CPU, MPS, Args, Kwargs, map_tensors, names_mps, tensors
from mpsshim.pytorch.subclasses import has_own_handler, subclasses_are_on

# `to` has a wrapper of its own, and a view's dtype reinterprets bytes.
NOT_SUBSTITUTED = {"to", "view", "view_copy"}
# The functions that make a tensor of given data, and what each calls that argument.
_FROM_DATA = {"tensor": "data", "as_tensor": "data", "asarray": "obj", "new_tensor": "data"}
_PYTHON_DTYPES: dict[Any, torch.dtype] = {float: torch.float64, complex: torch.complex128}


def install(edits: Edits) -> None:
    for name in ("nested_tensor", "as_nested_tensor"):
        edits.wrap(torch.nested, name, _call_on_downloads)
    for owner, name in schemas.taking("dtype"):
        if name.startswith("sparse_") and name.endswith("_tensor"):
            edits.wrap(owner, name, _call_with_any_values)
        elif name.endswith("_like"):
            edits.wrap(owner, name, _call_like)
        elif name not in NOT_SUBSTITUTED:
            takes_data = name in _FROM_DATA
            edits.wrap(owner, name, _call_with_any_data if takes_data else _call_with_any_dtype)


def _call_with_any_data(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Look first at a tensor that is given as data, whose `__torch_function__` torch does not ask."""
    name = function.__name__
    data = _data_argument(name, args, kwargs)
    if not isinstance(data, Tensor):
        return _call_with_any_dtype(function, *args, **kwargs)
    like = args[0] if name == "new_tensor" else data
    if isinstance(data, Hosted) and is_hosted(data):
        if like is not data:  # older releases would take the data's device
            kwargs["device"] = kwargs.get("device") or like.device
        return policy.from_hosted_data(function, data, args, kwargs)
    with without_torch_function():
        dtypes = {data.dtype, _explicit_dtype(args, kwargs) or like.dtype}
        is_at_risk = len(dtypes) == 2 and not dtypes.isdisjoint(CLAIMED)
    if is_at_risk and (like is data or not has_torch_function_unary(like)):
        device = torch.device(kwargs.get("device") or like.device)
        crosses = {device.type, data.device.type} == {"cpu", "mps"}
        if crosses and (result := _convert_data(function, args, kwargs, device)) is not None:
            return result
    return _call_with_any_dtype(function, *args, **kwargs)


def _call_like(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Skip the checks for the `ones_like` that starts each backward pass: it keeps the dtype."""
    if len(kwargs) == 1 and "memory_format" in kwargs:
        return function(*args, **kwargs)
    return _call_with_any_dtype(function, *args, **kwargs)


def _call_with_any_values(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Build a sparse tensor on the CPU if its values are hosted float64: torch does not ask them."""
    if any(is_hosted(t) and t.dtype in DOUBLES for t in tensors((args, kwargs))):
        return policy.from_hosted_values(function, args, kwargs)
    args, kwargs = _downloaded(args, kwargs)
    return _call_with_any_dtype(function, *args, **kwargs)


def _call_on_downloads(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _downloaded(args, kwargs)
    return function(*args, **kwargs)


def _downloaded(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The parts of a sparse or nested tensor that is for the CPU, moved there before any cast."""
    devices = (v for v in (*args, *kwargs.values()) if isinstance(v, (str, torch.device)))
    if not any(str(device).startswith("cpu") for device in devices):
        return args, kwargs
    moved: tuple[Args, Kwargs] = map_tensors(lambda t: t.cpu() if t.is_mps else t, (args, kwargs))
    return moved


def _call_with_any_dtype(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if ("dtype" in kwargs or "device" in kwargs) and _is_bound_to_fail(function, args, kwargs):
        result = _ask_policy(function, args, kwargs)
        if result is not None:
            return result
    try:
        result = function(*args, **kwargs)
    except (TypeError, RuntimeError) as error:
        if not policy.is_refusal(error):
            raise
    else:  # complex128, and anything while compiling, is allocated without complaint
        if type(result) is Tensor and not has_torch_function_unary(result):
            if result.dtype not in CLAIMED:
                return result
        elif not isinstance(result, Tensor):
            return result
        with without_torch_function():
            if result.dtype not in CLAIMED or not result.is_mps:
                return scalars.noted(result)
    result = _ask_policy(function, args, kwargs)
    if result is None:  # not ours to repair: repeat the call so that torch raises its own error
        return function(*args, **kwargs)
    return result


def _is_bound_to_fail(function: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether the arguments plainly ask MPS for a dtype that it lacks.

    An exception costs more than this look, and torch 2.14 does not always raise one.
    """
    dtype, device = kwargs.get("dtype"), kwargs.get("device")
    data = args[0] if args else None
    if isinstance(data, Tensor) and has_own_handler(type(data)) and subclasses_are_on():
        return False  # it is seen again when the subclass's handler makes the call
    with without_torch_function():
        if dtype is None and device is not None and isinstance(data, Tensor):
            dtype = data.dtype
        elif dtype is None and device is not None and type(data).__name__ == "ndarray":
            dtype = torch.float64 if args[0].dtype.char == "d" else None
        if type(dtype) is not torch.dtype or dtype not in CLAIMED:
            return False
        if isinstance(data, Hosted):  # it stays exact in any mode, and sees to that itself
            return False
        from_mps = isinstance(data, Tensor) and data.is_mps
    return names_mps(device) or (
        from_mps and not signatures.ignores_operands_device(function.__name__)
    )


def _ask_policy(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """The result of a call that asks MPS for a dtype that it lacks; None if it does not."""
    name, device = function.__name__, torch.device(kwargs.get("device") or MPS)
    if name in _FROM_DATA:
        return _convert_data(function, args, kwargs, device)
    explicit = _explicit_dtype(args, kwargs)
    copies_dtype = explicit is None and signatures.is_like_its_operand(name)
    dtype = explicit or _implied_dtype(name, args, kwargs)
    asked = None if dtype is None else policy.request(dtype, named=not copies_dtype)
    if asked is None or device.type != "mps":
        return None
    if _makes_values_from_scalars(name) and kwargs.get("out") is None:
        plain = {**kwargs, "dtype": dtype, "device": CPU, "requires_grad": False}
        return _as_leaf(policy.convert(function(*args, **plain), device, dtype), kwargs)
    return policy.call(function, args, kwargs, asked)


def _convert_data(function: Function, args: Args, kwargs: Kwargs, device: torch.device) -> Any:
    """Make the tensor in full precision first, so that the policy sees its true values."""
    name, explicit = function.__name__, _explicit_dtype(args, kwargs)
    data = _data_argument(name, args, kwargs)
    dtype = explicit or (args[0].dtype if name == "new_tensor" else None)
    plain = {key: value for key, value in kwargs.items() if key != "requires_grad"}
    if isinstance(data, Tensor):
        source = function(*args, **{**plain, "dtype": data.dtype, "device": data.device})
    else:
        source = function(*args, **{**plain, "dtype": dtype, "device": CPU})
    takes_default = dtype is None and not hasattr(data, "dtype")
    named = explicit is not None or (takes_default and torch.get_default_dtype() in CLAIMED)
    return _as_leaf(policy.convert(source, device, dtype, named=named), kwargs)


def _as_leaf(result: Tensor | None, kwargs: Kwargs) -> Tensor | None:
    return result.requires_grad_() if result is not None and kwargs.get("requires_grad") else result


def _data_argument(name: str, args: Args, kwargs: Kwargs) -> Any:
    position = 1 if name == "new_tensor" else 0
    return args[position] if position < len(args) else kwargs.get(_FROM_DATA[name])


def _explicit_dtype(args: Args, kwargs: Kwargs) -> torch.dtype | None:
    dtype = kwargs.get("dtype") or next((a for a in args if type(a) is torch.dtype), None)
    return _PYTHON_DTYPES.get(dtype, dtype)


def _implied_dtype(name: str, args: Args, kwargs: Kwargs) -> torch.dtype | None:
    """The dtype of a factory that is given none; None for other functions."""
    if signatures.is_like_its_operand(name):
        return next(tensors((args, kwargs))).dtype
    if not signatures.is_factory(name):
        return None
    default = torch.get_default_dtype()
    has_complex = any(isinstance(value, complex) for value in (*args, *kwargs.values()))
    return torch.promote_types(default, torch.complex64) if has_complex else default


def _makes_values_from_scalars(name: str) -> bool:
    """`arange`, `linspace`, `scalar_tensor` and the like, which float32 would compute badly."""
    return signatures.is_factory(name) and name in schemas.op_names(r"Scalar (end|s)\b")
