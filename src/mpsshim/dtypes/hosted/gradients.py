"""Pass a gradient between autograd, which sees hosted tensors as the CPU's, and Python code.

C++ makes gradients without a class, and Python may answer with a tensor in the other place.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsshim.dtypes.hosted.tensor import Hosted, alias, host
from mpsshim.dtypes.hosted.transfers import download, upload
from mpsshim.patching.proxies import Function
from mpsshim.pytorch.internals import plain_to
from mpsshim.pytorch.subclasses import without_subclasses


class Slot(NamedTuple):
    """What a tensor's gradient must be like."""

    is_hosted: bool
    is_on_device: bool
    dtype: torch.dtype


def slot_of(value: object) -> Slot | None:
    if not isinstance(value, Tensor):
        return None
    with without_subclasses():
        return Slot(isinstance(value, Hosted), value.is_mps, value.dtype)


def slots_of(values: Any) -> list[Slot | None]:
    return list(map(slot_of, values if isinstance(values, (tuple, list)) else [values]))


def for_python(gradient: Any, slot: Slot | None) -> Any:
    """Return the gradient as a hosted tensor if its input was one.

    An alias is marked, since the same gradient may flow on to a CPU tensor.
    """
    if slot is None or not isinstance(gradient, Tensor):
        return gradient
    if slot.is_hosted == isinstance(gradient, Hosted):
        return gradient
    return host(alias(gradient)) if slot.is_hosted else alias(gradient)


def for_engine(gradient: Any, slot: Slot | None) -> Any:
    """Return the gradient as a plain tensor, in the memory where its input is."""
    if slot is None or not isinstance(gradient, Tensor):
        return gradient
    with without_subclasses():
        if isinstance(gradient, Hosted) and slot.is_on_device:
            return upload(plain_to(gradient, slot.dtype))
        if slot.is_hosted and gradient.is_mps:
            return plain_to(download(gradient), slot.dtype)
        # Not an alias: autograd would take that for its own, and add later gradients into it.
        return Tensor.clone(gradient) if isinstance(gradient, Hosted) else gradient


def each(convert: Function, gradients: Any, slots: list[Slot | None]) -> Any:
    """Convert one gradient or a tuple of them, which may be longer than the slots."""
    if not isinstance(gradients, tuple):
        return convert(gradients, slots[0]) if slots else gradients
    return (*map(convert, gradients, slots), *gradients[len(slots) :])
