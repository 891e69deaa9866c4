"""Complete the hosted class, which `tensor.py` cannot do without importing its own users.

Beside `__torch_function__` it gets shortcuts for what is called most, since torch takes longer to
reach that handler than a small op takes to run.
"""

from typing import Any

from torch import Tensor, nn

from mpsshim.dtypes.hosted import dispatch, hooks, saving, shared_values
from mpsshim.dtypes.hosted.tensor import ATTRIBUTES, QUERIES, Foremost, Hosted, host, hosted_class
from mpsshim.patching.proxies import Function
from mpsshim.pytorch.internals import TensorBase
from mpsshim.pytorch.subclasses import (
    DATA,
    call_without_subclasses,
    has_own_handler,
    modes_are_on,
    subclasses_are_on,
    without_subclasses,
)

# Not the reflected forms: Python would then prefer them to the left operand's own.
_OPERATORS = ("__add__", "__sub__", "__mul__", "__truediv__", "__matmul__")
_OPERANDS = frozenset((Hosted, hosted_class(nn.Parameter), int, float))
_get_grad = vars(TensorBase)["grad"].__get__
_set_grad = vars(TensorBase)["grad"].__set__
_requires_grad = vars(TensorBase)["requires_grad"]


def install() -> None:
    foremost: dict[str, Any] = {
        "__torch_function__": classmethod(dispatch.torch_function),
        "__reduce_ex__": saving.reduce,
    }
    for name, member in foremost.items():
        setattr(Foremost, name, member)
    members: dict[str, Any] = {
        **foremost,
        "data": property(_data, hooks.set_data),
        "grad": property(_grad, _assign_grad, lambda t: _assign_grad(t, None)),
        "requires_grad": property(_reader(_requires_grad.__get__), _requires_grad.__set__),
        **{name: _complex_part(name) for name in ("real", "imag")},
        **{name: property(_reader(vars(TensorBase)[name].__get__)) for name in ATTRIBUTES},
        **{name: _query(getattr(TensorBase, name)) for name in QUERIES},
        **{name: _operator(name) for name in _OPERATORS},
    }
    for name, member in members.items():
        setattr(Hosted, name, member)


def _reader(get: Function) -> Function:
    return lambda *only_self: call_without_subclasses(get, (), only_self)


def _query(method: Function) -> Function:
    return lambda *args, **kwargs: call_without_subclasses(method, (), args, kwargs)


def _data(t: Hosted) -> Any:
    if has_own_handler(t.plain_class) and subclasses_are_on():
        return DATA.__get__(t)
    with without_subclasses():
        return host(DATA.__get__(t))


def _grad(t: Tensor) -> Tensor | None:
    grad: Tensor | None = call_without_subclasses(_get_grad, (), (t,))
    return grad if grad is None or type(grad) is Hosted else host(grad)


def _assign_grad(t: Tensor, grad: Tensor | None) -> None:
    if grad is None:
        call_without_subclasses(_set_grad, (), (t, None))
    else:
        _set_grad(t, grad)


def _complex_part(name: str) -> property:
    """`real` or `imag`, with a setter that, unlike torch's, can copy from the device."""
    get = vars(TensorBase)[name].__get__
    return property(get, lambda t, value: get(t).__setitem__(..., value))


def _operator(name: str) -> Function:
    native, reflected = getattr(TensorBase, name), f"__r{name[2:]}"

    def operator(t: Hosted, other: Any) -> Any:
        if type(t) in _OPERANDS and type(other) in _OPERANDS:
            if not subclasses_are_on():
                return native(t, other)
            if not (modes_are_on() or shared_values.links):
                return dispatch.wrap_result(call_without_subclasses(native, (), (t, other)))
        is_reflected = _reflects_first(t, other, reflected)
        result = getattr(other, reflected)(t) if is_reflected else NotImplemented
        return getattr(super(Hosted, t), name)(other) if result is NotImplemented else result

    return operator


def _reflects_first(t: Hosted, other: object, reflected: str) -> bool:
    """Whether Python would ask the right operand first, if the left one had its plain class."""
    kind = type(other)
    is_derived = issubclass(kind, t.plain_class) and not issubclass(kind, type(t))
    return is_derived and getattr(kind, reflected) is not getattr(t.plain_class, reflected)
