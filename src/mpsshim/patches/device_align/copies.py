"""Copies of off-device tensors: made once, never stale, freed with the original."""

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsshim.dtypes import policy
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, operands


class _Copy(NamedTuple):
    original: "weakref.ref[Tensor]"
    layout: tuple[object, ...]
    snapshot: Tensor  # writes through `.data` or NumPy leave no other trace
    copy: Tensor
    version: int


_copies: dict[tuple[int, torch.device], _Copy] = {}


def copy_on(t: Tensor, device: torch.device, patch: str) -> tuple[Tensor, bool]:
    """`t` on the device, with its gradient's way back, and whether it had to be copied now."""
    base = internals.base_of(t)
    base = base if base.numel() == t.numel() else t  # a view of the whole, as in `w.t()`
    if not _lasts(t, base):
        return policy.move(t, device, patch), True
    key, layout = (id(base), device), (t.dtype, t.shape, t.stride(), t.storage_offset())
    known, current = _copies.get(key), _bytes(t)
    fresh = (
        known is None
        or known.layout != layout
        or internals.version_of(known.copy) != known.version
        or not torch.equal(known.snapshot, current)
    )
    if known is None or fresh:
        with torch.inference_mode(False):
            copy = policy.move(t.detach(), device, patch)
            original = weakref.ref(base, functools.partial(_forget, key))
            known = _copies[key] = _Copy(
                original, layout, current.clone(), copy, internals.version_of(copy)
            )
    tracked = t.requires_grad and torch.is_grad_enabled()
    return _with_gradient(t, [known.copy]) if tracked else known.copy, fresh


def clear() -> None:
    _copies.clear()


def _lasts(t: Tensor, base: Tensor) -> bool:
    """Whether it is a plain weight or constant, rather than the result of this step."""
    return (
        base.grad_fn is None
        and operands.has_values(t)
        and not (t.is_inference() or t.is_quantized or internals.is_tracing())
        and not internals.is_transforming()
    )


def _bytes(t: Tensor) -> Tensor:
    """The bytes of a tensor, in which NaN equals NaN."""
    flat = t.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _forget(key: tuple[int, torch.device], dead: object) -> None:
    _copies.pop(key, None)


class _StandIn(torch.autograd.Function):
    """The cached copy, as if it had just been made from the original."""

    @staticmethod
    def forward(context: Any, original: Tensor, copy: list[Tensor]) -> Tensor:
        context.home = (original.device, original.dtype)
        return copy[0].detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        device, dtype = context.home
        return grad.to(device).to(dtype), None


_with_gradient: Function = _StandIn.apply
