"""Cast to a narrower dtype, and say so if that destroys values rather than rounding them."""

import contextvars
import functools
import sys
from typing import Any

import torch
from torch import Tensor

from mpsshim.base import settings, shell, versions
from mpsshim.base.exceptions import PrecisionWarning, StrictError
from mpsshim.dtypes import modes
from mpsshim.patching import warning_frames
from mpsshim.pytorch import internals, operands
from mpsshim.pytorch.internals import plain_to, without_dispatch_modes, without_torch_function
from mpsshim.pytorch.operands import has_values
from mpsshim.recording import callsites, events, float64_work, formatting

EXACT_INTEGERS = 2**24  # float32 has every whole number up to here
_COARSE = 2**20  # from here float32 moves in steps of 1/8 or more, as it does for Julian dates
_LARGEST_ID = 2.0**63  # floats above this are all whole, and no ids or timestamps
_FEWEST_STEPS = 8  # fewer make no series
AT_RISK = (torch.float64, torch.complex128, torch.int64, torch.int32)
_RAISING = {"over": "raise", "under": "raise", "invalid": "ignore"}
_warned: set[object] = set()  # the calls that have been warned of
events.on_clear.append(_warned.clear)


def checked_cast(
    t: Tensor, dtype: torch.dtype, name: str | None = None, may_raise: bool = True
) -> Tensor:
    """`t.to(dtype)`, with a PrecisionWarning if values are damaged."""
    if (cast := cast_if_harmless(t, dtype)) is not None:
        return cast
    if t.dtype in AT_RISK and t.layout is not torch.strided and type(t) is Tensor:
        checked_cast(operands.stored_values(t), dtype, name, may_raise)
    if t.dtype in AT_RISK and has_values(t) and not internals.is_tracing():
        was_tried = internals.is_plain(t) and not t.requires_grad
        with without_dispatch_modes(), without_torch_function(), torch.no_grad():
            values = t.detach()
            if was_tried:
                return _check(values, dtype, name, may_raise)
            if cast_if_harmless(values, dtype) is None:
                _check(values, dtype, name, may_raise)
    return plain_to(t, dtype)


def _check(t: Tensor, dtype: torch.dtype, name: str | None, may_raise: bool) -> Tensor:
    cast = plain_to(t, dtype)
    if t.numel() == 0 or (not (t.is_floating_point() or cast.is_complex()) and is_small(cast)):
        return cast
    sites, strict = callsites.locate(), may_raise and settings.strict("precision")
    frame = callsites.frames()[0]
    # A line may hold several calls, and a later cell may give one of them other data.
    call = (sites, frame and (frame.f_code, frame.f_lasti), shell.cells_run())
    if (strict or call not in _warned) and (found := _damage(t.cpu(), cast.cpu())):
        kind, problem = found
        where, user = (formatting.whole(f"{file}:{line}") for file, line in sites)
        where += f" (called from {user})" if user != where else ""
        target = str(dtype).removeprefix("torch.")
        what = f"narrowing {f'{name} ' if name else ''}to {target} {problem}"
        advice = float64_work.WIDEN_THE_MODEL if modes.is_exact() else None
        remedy = f"or, {advice}" if advice else f"or {settings.EXACT_REMEDY}"
        message = f"{where}: {what}. Rescale or centre the data first, {remedy}"
        if strict:
            raise StrictError(f"MPSSHIM_STRICT=precision: {message}")
        warning_frames.warn_at(frame, message, PrecisionWarning)
        events.record("narrow_float64", "note", what, advice=advice, message=kind, sites=sites)
        _warned.add(call)
    return cast


def cast_if_harmless(t: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Cast plain float64 CPU data to float32; None for other tensors, or if there may be damage.

    NumPy reads the processor's overflow and underflow flags as it casts, which saves the passes
    that torch would need.
    """
    is_common = t.dtype is torch.float64 and dtype is torch.float32 and t.is_cpu
    if not is_common or t.requires_grad or not internals.is_plain(t) or t.is_neg():
        return None
    numpy, raising = _numpy()
    if numpy is None:
        return None
    try:
        array = numpy.from_dlpack(_Lent((t,)))
        if raising is not None:
            array = raising.copy().run(array.astype, "f")
        else:
            with numpy.errstate(**_RAISING):
                array = array.astype("f")
    except (FloatingPointError, BufferError, RuntimeError, TypeError):
        return None
    if not array.size:  # NumPy gives an empty array strides of 0
        return None
    cast = torch.from_numpy(array)
    return cast if numpy.vdot(array, array) < _COARSE**2 or is_small(cast, _COARSE) else None


class _Lent(tuple[Tensor]):
    """Lends a tensor's memory. `numpy()` would stop the tensor from being resized ever after, and
    torch's own `__dlpack__` takes longer than a small cast."""

    def __dlpack__(self, **options: object) -> object:
        return torch.to_dlpack(self[0])  # type: ignore[attr-defined]


@functools.cache
def _numpy() -> tuple[Any, contextvars.Context | None]:
    """NumPy, if torch found one that reports the flags, and from NumPy 2 a context in which they
    raise, which is ten times cheaper to enter than `errstate`."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not versions.matches(numpy.__version__, ">=2"):
        return numpy if numpy and versions.matches(numpy.__version__, ">=1.24") else None, None
    raising = contextvars.Context()
    raising.run(numpy.seterr, **_RAISING)
    return numpy, raising


def is_small(cast: Tensor, limit: int = EXACT_INTEGERS) -> bool:
    """Whether these values are below a limit: by default, where float32 has every whole number."""
    low, high = torch.stack(torch.aminmax(cast)).tolist()  # one wait for the GPU
    return bool(low > -limit and high < limit)


def _damage(wide: Tensor, narrow: Tensor) -> tuple[str, str] | None:
    """The name of the summary's message for the worst damage, and an example of it."""
    if narrow.is_complex():
        narrow = torch.view_as_real(narrow.resolve_conj())
        wide = torch.view_as_real(wide.resolve_conj().to(torch.complex128))
    if (lost := wide.isfinite() & narrow.isinf()).any():
        return "damaged", f"turns {wide[lost][0].item()!r} into infinity"
    if collision := _collision(wide, narrow):
        return "damaged", collision
    if (lost := (wide != 0) & (narrow == 0)).any():
        return "underflow", f"turns {wide[lost][0].item()!r} into zero"
    return None


def _collision(wide: Tensor, narrow: Tensor) -> str | None:
    large = (narrow.abs() >= EXACT_INTEGERS) & (narrow.abs() <= _LARGEST_ID)
    values = wide[large].unique()
    whole = values[values == values.round()]
    if (collides := _collides_with_next(whole, narrow.dtype)).any():
        first = int(collides.nonzero()[0])
        return f"makes the whole numbers {int(whole[first])} and {int(whole[first + 1])} equal"
    # Warn only if most values collide, as timestamps do: a few large ones collide by chance.
    seconds = values.floor().unique()
    if (collides := _collides_with_next(seconds, narrow.dtype)).sum() * 2 > len(collides):
        first = int(collides.nonzero()[0])
        return f"makes values near {int(seconds[first])} and {int(seconds[first + 1])} equal"
    return _collapsed_series(wide, narrow) if wide.is_floating_point() else None


def _collapsed_series(wide: Tensor, narrow: Tensor) -> str | None:
    """Whether most of the steps between large neighbours vanish, along some dimension."""
    for dim in range(wide.dim()):
        series, rounded = wide.movedim(dim, 0), narrow.movedim(dim, 0)
        before, after = series[:-1], series[1:]
        is_step = (before.abs() >= _COARSE) & ~torch.isclose(before, after, rtol=1e-14, atol=0)
        lost = is_step & (rounded[:-1] == rounded[1:])
        if lost.sum() * 2 > max(int(is_step.sum()), _FEWEST_STEPS):
            first, second = before[lost][0].item(), after[lost][0].item()
            return f"makes most neighbouring values equal, such as {first!r} and {second!r}"
    return None


def _collides_with_next(ascending: Tensor, dtype: torch.dtype) -> Tensor:
    """Which values become equal to the next."""
    return ascending[1:].to(dtype) == ascending[:-1].to(dtype)
