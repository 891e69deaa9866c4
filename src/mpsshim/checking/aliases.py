"""Find the operands of a call that share memory with what it writes, which copies would not."""

import math

import torch
from torch import Tensor

from mpsshim.checking.transfers import span, unexpanded
from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import CPU, Args, Kwargs


def merged(op: OpOverload, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """The arguments, with one object for a target and its equal views, as tied weights are.

    Copies keep an operand's identity, so they then behave as the originals do. None if a target
    overlaps another operand in part: no copy of that call is the same call.
    """
    written = operands.targets(op, args, kwargs) + operands.side_outputs(op, args, kwargs)
    targets: dict[torch.UntypedStorage, list[Tensor]] = {}
    for t in filter(operands.has_values, written):
        targets.setdefault(t.untyped_storage(), []).append(t)
    same: dict[int, Tensor] = {}
    for t in operands.tensors((args, kwargs)) if targets else ():
        for target in targets.get(t.untyped_storage(), ()) if operands.has_values(t) else ():
            if t is target or (t.numel() and _view(t) == _view(target)):
                same.setdefault(id(t), target)
            elif _overlap(t, target):
                return None
    result: tuple[Args, Kwargs] = operands.map_tensors(lambda t: same.get(id(t), t), (args, kwargs))
    return result


def _view(t: Tensor) -> tuple[object, ...]:
    return t.dtype, t.shape, t.stride(), t.storage_offset(), t.is_conj(), t.is_neg()


def _bytes(t: Tensor) -> range:
    start = int(t.storage_offset()) * t.element_size()
    return range(start, start + span(t.shape, t.stride()) * t.element_size())


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two views of one storage have a byte in common. Two columns of a matrix have none."""
    ranges = _bytes(a), _bytes(b)
    if max(r.start for r in ranges) >= min(r.stop for r in ranges):
        return False
    unit, start = math.gcd(a.element_size(), b.element_size()), min(r.start for r in ranges)
    length = (max(r.stop for r in ranges) - start) // unit
    is_taken = torch.zeros(length, dtype=torch.bool, device=CPU)

    def part(t: Tensor) -> Tensor:
        width = t.element_size() // unit
        strides = (*(step * width for step in t.stride()), 1)
        return is_taken.as_strided((*t.shape, width), strides, (_bytes(t).start - start) // unit)

    unexpanded(part(a)).fill_(True)
    return bool(unexpanded(part(b)).any())
