"""The hosted tensor: an ordinary CPU tensor whose class says that it is on `mps`.

C++ sees a CPU tensor, so autograd's formulas, composite ops and LAPACK give the CPU's bits. A
wrapper subclass could not do that: backward formulas call factories in C++ with its dtype and its
device. `members.py` gives the class its `__torch_function__`.

While subclass handling is off, as it is inside that handler, a hosted tensor tells the truth: it
is on the CPU. The functions of this package run in that state unless they say otherwise.
"""

import copyreg
import functools
import inspect
import operator
from typing import Any

import torch
from torch import Tensor

from mpsshim.pytorch import compiler, functorch
from mpsshim.pytorch.internals import TensorBase, without_dispatch_modes
from mpsshim.pytorch.operands import CPU, MPS
from mpsshim.pytorch.subclasses import (
    TensorType,
    has_own_handler,
    make_subclass,
    subclasses_are_on,
    without_subclasses,
)


class _HostedType(TensorType):
    """The type of a hosted class, which bears its plain class's name and so is pickled as that."""


class _HostedSubclassType(_HostedType):
    """Makes `type(self)` serve a subclass's own methods as the subclass itself would."""

    plain_class: type[Tensor]

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.plain_class)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(cls, subclass)

    def __setattr__(cls, name: str, value: object) -> None:
        setattr(cls.plain_class, name, value)


def _as_plain_class(kind: Any) -> Any:
    return operator.getitem, ((kind.plain_class,), 0)


copyreg.pickle(_HostedType, _as_plain_class)


class Foremost:
    """The first base of a hosted subclass: the few members that come before the subclass's own."""

    __slots__ = ()

    def __new__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make a tensor as the plain class does: `type(x)(data)` is hosted only if the data is."""
        made: Any = cls.plain_class.__new__(cls.plain_class, *args, **kwargs)
        if not issubclass(type(made), cls):  # otherwise Python makes this call
            made.__init__(*args, **kwargs)
        return made

    def __init_subclass__(cls) -> None:
        """Keep a hosted class out of any register of subclasses."""


class Hosted(Tensor, metaclass=_HostedType):
    plain_class: type[Tensor] = Tensor  # what it would be on the CPU

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return Foremost.__new__(cls, *args, **kwargs)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return MPS if subclasses_are_on() else CPU

    @property
    def is_mps(self) -> bool:  # type: ignore[override]
        return bool(subclasses_are_on())

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return not subclasses_are_on()

    def as_subclass(self, cls: Any) -> Any:
        with without_subclasses():
            if self.layout is torch.strided and not self.is_nested:
                return host(_as_subclass(self, cls))
            made = alias(self)  # torch's own method needs strides, and `torch.load` calls it
            made.__class__ = cls
            return host(made)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = self.numpy()  # refused, as for any tensor on MPS, unless a patch allows it
        return array if dtype is None else array.astype(dtype, copy=False)


# Libraries choose their backend by the module of a tensor's class, as opt_einsum and autoray do.
Hosted.__module__, Hosted.__name__, Hosted.__qualname__ = Tensor.__module__, "Tensor", "Tensor"

# `members.py` speeds these up by passing `__torch_function__` by, which a subclass may rely on.
ATTRIBUTES = ("shape", "dtype", "ndim", "layout", "is_sparse", "is_leaf", "grad_fn", "is_nested")
QUERIES = ("size", "dim", "ndimension", "numel", "is_floating_point", "is_complex", "stride")


def is_hosted(value: object) -> bool:
    """Whether this is a hosted tensor, and is being seen as one."""
    return isinstance(value, Hosted) and subclasses_are_on()


def host(t: Tensor) -> Tensor:
    """Mark a CPU tensor as hosted. Assigning the class keeps its identity and adds no graph node."""
    if type(t) is Tensor:
        t.__class__ = Hosted
    elif not compiler.is_symbolic(t):
        t.__class__ = hosted_class(type(t))
    return t


@functools.cache
def hosted_class(kind: type[Tensor]) -> type[Tensor]:
    """The hosted form of a tensor class, such as `nn.Parameter`. Its own members come first."""
    if kind is Tensor:
        return Hosted
    if issubclass(kind, Hosted):
        return kind
    namespace: dict[str, Any] = {
        "plain_class": kind,
        **{name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    if has_own_handler(kind):
        for name in (*ATTRIBUTES, *QUERIES, "requires_grad"):
            namespace[name] = inspect.getattr_static(kind, name)
    if becomes := getattr(kind, "cls_to_become", None):  # a lazy module's parameter
        namespace["cls_to_become"] = hosted_class(becomes)
    metaclass: Any = type(type(kind).__name__, (_HostedSubclassType, type(kind)), {})
    copyreg.pickle(metaclass, _as_plain_class)
    # Not by a call of the metaclass, which may be the user's own.
    parts = (kind.__name__, (Foremost, kind, Hosted), namespace)
    made: type[Tensor] = type.__new__(metaclass, *parts)
    _HostedType.__init__(made, *parts)
    return made


def alias(t: Tensor) -> Tensor:
    """A plain tensor of the same memory and history, which can be marked without marking `t`."""
    with without_subclasses():
        is_dense = t.layout is torch.strided and not t.is_nested
        if is_dense and functorch.may_have_transform_state(t):
            with torch.enable_grad():
                return Tensor.view_as(t, t)
        if not t.requires_grad:
            return Tensor.detach(t)
        with torch.enable_grad():
            return _as_subclass(t, Tensor) if is_dense else Tensor.clone(t)


def _as_subclass(t: Tensor, kind: type[Tensor]) -> Tensor:
    with without_dispatch_modes():  # under one, older releases cannot give the result its class
        made: Tensor = TensorBase.as_subclass(t, kind)
    return made


def plain_leaf(t: Hosted) -> Tensor:
    """`t` as it would be on the CPU: the same memory, class and attributes, with no history."""
    with without_subclasses():
        leaf: Tensor = make_subclass(t.plain_class, Tensor.detach(t), t.requires_grad)
        leaf.__class__ = t.plain_class  # a wrapper may have marked it
    leaf.__dict__.update(t.__dict__)
    return leaf
