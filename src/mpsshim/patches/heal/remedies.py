"""The ways to make a call, the cheapest first."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from mpsshim.checking import transfers
from mpsshim.ops import contiguous, cpu_fallback, cpu_forms
from mpsshim.pytorch import mapping, operands
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import Args, Kwargs
from mpsshim.recording import events, op_settings

PATCH = "heal"


class Remedy(NamedTuple):
    call: Callable[[OpOverload, Args, Kwargs], Any]
    words: str = ""
    variable: str = ""  # the one that makes it permanent, if any does


def _with_contiguous_operands(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    result = contiguous.keeping_layout(op, args, kwargs)
    what = f"{operands.name_of(op)} was given contiguous operands (its kernel is faulty)"
    events.record(PATCH, "workaround", what, nbytes=operands.nbytes(result))
    return result


def _on_cpu(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    return cpu_fallback.on_cpu(cpu_forms.of(op), args, kwargs, PATCH, "its kernel is faulty")


def _on_cpu_by_flat_copies(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run the op on the CPU without the strided copies of the other remedies, which may be faulty."""
    started = time.perf_counter()
    originals: dict[int, Tensor] = {}

    def download(t: Tensor) -> Tensor:
        copy = transfers.download(t) if t.is_mps else t
        originals[id(copy)] = t
        return copy

    def write_back(copy: Tensor) -> None:
        target = originals[id(copy)]
        if target is not copy:
            transfers.write(
                target if target.shape == copy.shape else target.resize_(copy.shape), copy
            )

    upload = None if kwargs.get("device") == operands.CPU else transfers.upload
    result = mapping.call_on_copies(
        op,
        args,
        kwargs,
        download,
        receive=upload,
        adapt=operands.for_cpu,
        via=cpu_forms.of(op),
        write_back=write_back,
    )
    what = f"{operands.name_of(op)} ran on the CPU (its kernel is faulty)"
    size, seconds = operands.nbytes((args, result)), time.perf_counter() - started
    events.record(PATCH, "cpu", what, nbytes=size, seconds=seconds)
    return result


NONE = Remedy(lambda op, args, kwargs: op(*args, **kwargs))
CONTIGUOUS = Remedy(
    _with_contiguous_operands, "gets contiguous operands", op_settings.CONTIGUOUS_OPS
)
CPU = Remedy(_on_cpu, "runs on the CPU", op_settings.CPU_OPS)
FLAT = Remedy(_on_cpu_by_flat_copies, "runs on the CPU, by copies of flat memory")


def to_try(current: Remedy, args: Args, kwargs: Kwargs) -> list[Remedy]:
    """The remedy in use, and then the dearer ones that would change this call."""
    ladder = [NONE, CONTIGUOUS, CPU, FLAT]
    dearer = ladder[ladder.index(current) + 1 :]
    is_plain = contiguous.are_plain(args, kwargs)
    return [current, *(r for r in dearer if not (r is CONTIGUOUS and is_plain))]
