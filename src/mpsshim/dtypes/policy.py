"""The one place that decides what becomes of a dtype that MPS lacks.

Entry points and patches parse their arguments and ask here. A patch that passes its own name is
served even when no patch has claimed the dtype, so that it works alone.
"""

import functools
import re
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from mpsshim.base import mps_errors, settings
from mpsshim.dtypes import modes, narrowing, scalars
from mpsshim.dtypes.damage import checked_cast
from mpsshim.dtypes.hosted import hosting, layouts, support, symbolic
from mpsshim.dtypes.hosted.tensor import Hosted, is_hosted
from mpsshim.dtypes.request import DOUBLES, Request
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.patching.shared_edits import shared
from mpsshim.pytorch import compiler, internals, operands
from mpsshim.pytorch.internals import plain_to
from mpsshim.pytorch.operands import CPU, Args, Kwargs
from mpsshim.recording import events

_REFUSAL = re.compile(f"{mps_errors.FLOAT64}|{mps_errors.UNSUPPORTED_DTYPE}")

# The dtypes that the entry points look out for, each with the first of its claims.
CLAIMED: dict[torch.dtype, tuple[bool, str]] = {}
_claims: set[tuple[torch.dtype, bool, str]] = set()  # a dtype, `exact_only` and the patch


class DtypePolicy(Protocol):
    """What a dtype that MPS lacks can become. A module serves as one."""

    def to_mps(self, t: Tensor, request: Request, **options: Any) -> Tensor: ...

    def call(self, function: Function, args: Args, kwargs: Kwargs, request: Request) -> Any: ...

    def promote(self, function: Function, args: Args, kwargs: Kwargs, request: Request) -> Any: ...


def claim(edits: Edits, dtypes: Iterable[torch.dtype], exact_only: bool = False) -> None:
    """Have these dtypes handled, in the name of a patch, wherever they reach MPS.

    With `exact_only`, they are left to fail while the mode is not `exact`.
    """
    for dtype in dtypes:
        if (dtype, exact_only, edits.name) not in _claims:
            _toggle_claim(dtype, exact_only, edits.name)
            edits.on_undo(functools.partial(_toggle_claim, dtype, exact_only, edits.name))
        if dtype is torch.float64:
            prepare(edits)


@shared
def prepare(edits: Edits) -> None:
    """Be ready for `exact`, for a patch that asks the policy."""
    internals.optional(edits, "exact float64", support.install_when_needed)


def request(
    dtype: torch.dtype, named: bool, patch: str | None = None, name: str | None = None
) -> Request | None:
    """A request for this dtype on MPS; None if MPS has the dtype, or no patch handles it."""
    if patch is None or dtype not in DOUBLES:
        exact_only, patch = CLAIMED.get(dtype, (False, None))
        if patch is None or (exact_only and not modes.is_exact()):
            return None
    return Request(dtype, named, patch, name)


def can_host() -> bool:
    return internals.has("exact float64")


def policy_for(asked: Request) -> DtypePolicy:
    if not facts.MPS_IS_USED.holds:
        facts.MPS_IS_USED.establish()
    if asked.dtype not in DOUBLES:
        return narrowing
    if internals.is_tracing():
        symbolic.mode_guard.add()
    if modes.is_exact() and can_host():
        support.ensure()
        return symbolic if compiler.active_fake_mode() else hosting
    return narrowing


def convert(
    t: Tensor,
    device: torch.device | None,
    dtype: torch.dtype | None,
    *,
    named: bool | None = None,
    patch: str | None = None,
    name: str | None = None,
    **options: Any,
) -> Tensor | None:
    """`t.to(device, dtype)` where MPS would refuse it; None where torch needs no help.

    A `dtype` counts as named by the code, unless `named` says that it was taken from a tensor.
    """
    if is_hosted(t):  # it stays exact in any mode, and converts itself
        return None
    target = (device or t.device).type
    asked = request(dtype or t.dtype, dtype is not None if named is None else named, patch, name)
    if target == "mps" and layouts.must_be_hosted(t):
        return _host_for_layout(t, dtype or t.dtype, asked)
    if asked is None:
        if target == "mps" and t.requires_grad and request(t.dtype, False, patch):
            cast = plain_to(t, dtype)  # in one step, backward would widen on the GPU
            return plain_to(cast, device, **options)
    elif target == "mps":
        return policy_for(asked).to_mps(t, asked, **options)
    elif target == "cpu" and t.is_mps:
        return _to_cpu(t, asked, **options)
    return None


def move(t: Tensor, device: torch.device, patch: str, name: str | None = None) -> Tensor:
    """`t.to(device)`, for a patch that moves a tensor of any dtype."""
    moved = convert(t, device, None, patch=patch, name=name)
    return plain_to(t, device) if moved is None else moved


def move_sparse(t: Tensor, patch: str, keep: bool) -> Tensor:
    """`t.to("mps")` for a new sparse tensor. With `keep`, float64 stays exact in any mode."""
    if keep and t.dtype in DOUBLES:
        return hosting.of_layout(t, t.dtype, is_new=True)
    if asked := request(t.dtype, False):
        patch = asked.patch
    if layouts.must_be_hosted(t):
        return _host_for_layout(t, t.dtype, request(t.dtype, False, patch), is_new=True)
    return move(t, operands.MPS, patch)


def call(function: Function, args: Args, kwargs: Kwargs, asked: Request) -> Any:
    """Make a call that would give a result on MPS in the requested dtype."""
    return policy_for(asked).call(function, args, kwargs, asked)


def promote(function: Function, args: Args, kwargs: Kwargs, patch: str) -> Any:
    """Make a call that MPS refused because its operands promote to float64.

    Returns NotImplemented if promotion is not the cause.
    """
    found = list(operands.tensors((args, kwargs)))
    by_default_dtype = torch.get_default_dtype() in DOUBLES
    by_scalar = any(t.dtype in DOUBLES and t.dim() == 0 for t in found)
    if not ((by_default_dtype or by_scalar) and any(t.is_mps for t in found)):
        return NotImplemented
    asked = Request(torch.float64, by_default_dtype, patch)
    chosen: DtypePolicy = hosting if any(map(is_hosted, found)) else policy_for(asked)
    return chosen.promote(function, args, kwargs, asked)


def from_hosted_data(function: Function, data: Hosted, args: Args, kwargs: Kwargs) -> Any:
    """Make a tensor of hosted data, which stays exact in any mode."""
    return hosting.from_hosted_data(function, data, args, kwargs)


def from_hosted_values(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Make a sparse tensor of hosted values, which stay exact in any mode."""
    return hosting.from_hosted_values(function, args, kwargs)


def ready_to_copy(source: Tensor, target: Tensor) -> Tensor | None:
    """The source in a form that can be copied into the target; None if it is fine as it is."""
    if source.is_mps and target.is_cpu:
        return convert(source, CPU, target.dtype)
    if not (target.is_mps and source.is_cpu and source.dtype in CLAIMED):
        return None
    if target.dtype is narrowing.stand_in(source.dtype):
        return checked_cast(source, target.dtype)
    return plain_to(source, target.dtype)  # in one step, backward would widen on the GPU


def dtype_on_mps(dtype: torch.dtype) -> torch.dtype:
    """The dtype that a tensor of this dtype has once it is on MPS."""
    is_narrowed = dtype in DOUBLES and policy_for(Request(dtype, False, "")) is narrowing
    return narrowing.stand_in(dtype) if is_narrowed else dtype


def refuse_damage(t: Tensor, asked: Request) -> None:
    """Raise now the `StrictError` that converting `t` would raise."""
    if settings.strict("precision") and policy_for(asked) is narrowing and not is_hosted(t):
        checked_cast(t.detach(), narrowing.stand_in(asked.dtype), asked.name)


def is_refusal(error: BaseException) -> bool:
    """Whether this is MPS saying that it lacks a dtype."""
    return type(error) in (TypeError, RuntimeError) and bool(_REFUSAL.search(str(error)))


def _toggle_claim(dtype: torch.dtype, exact_only: bool, patch: str) -> None:
    _claims.symmetric_difference_update({(dtype, exact_only, patch)})
    if left := [claim[1:] for claim in _claims if claim[0] is dtype]:
        CLAIMED[dtype] = min(left)
    else:
        del CLAIMED[dtype]


def _host_for_layout(
    t: Tensor, dtype: torch.dtype, asked: Request | None, is_new: bool = False
) -> Tensor:
    layouts.note_hosting()
    support.ensure()
    if asked is None:
        return hosting.of_layout(t, dtype, is_new)
    if policy_for(asked) is not narrowing:
        return hosting.to_mps(t, asked)
    instead = narrowing.stand_in(dtype)
    result = hosting.of_layout(
        checked_cast(t, instead, asked.name), instead, t.dtype is not instead
    )
    narrowing.record(asked, result)
    return result


def _to_cpu(t: Tensor, asked: Request, **options: Any) -> Tensor:
    """`t.to("cpu", dtype)`. A Mac casts on the GPU, and fails or writes nothing; so cast after."""
    result = plain_to(plain_to(t, CPU), asked.dtype, **options)
    what = f"cast to {asked.dtype} after the copy to the CPU".replace("torch.", "")
    events.record(asked.patch, "workaround", what, nbytes=operands.nbytes(result), name=asked.name)
    scalars.note([result])
    return result
