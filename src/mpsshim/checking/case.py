"""One call, copied to the CPU with its operands' layouts, so that it can be made again anywhere."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mpsshim.checking import transfers
from mpsshim.checking.transfers import span, unexpanded
from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import CPU, Args, Kwargs

# A slice of a whole data set is copied without all the memory before it and between its rows.
_LONGEST_OFFSET = 1024
_LARGEST_BOUND = 1e4  # twice this fits in float16
INEXACT_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}
_INTEGERS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_DTYPES = INEXACT_DTYPES | _INTEGERS


class Operand(NamedTuple):
    """A tensor as a view of flat CPU memory. What lies outside the view is filled with ones."""

    memory: Tensor
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    is_mps: bool

    @classmethod
    def of(cls, t: Tensor) -> "Operand":
        size, stride, offset = tuple(t.shape), t.stride(), int(t.storage_offset())
        if not transfers.is_worth_copying(span(size, stride), t):
            stride = torch.empty(size, device="meta").stride()
        if offset > _LONGEST_OFFSET:
            offset = _LONGEST_OFFSET + offset % 64
        memory = torch.ones(offset + span(size, stride), dtype=t.dtype, device=CPU)
        operand = cls(memory, size, stride, offset, t.is_mps)
        target = unexpanded(operand.view(memory))
        target.copy_(transfers.download(t.detach()[tuple(map(slice, target.shape))]))
        return operand

    def view(self, memory: Tensor) -> Tensor:
        return memory.as_strided(self.size, self.stride, self.offset)

    def describe(self) -> str:
        dtype = str(self.memory.dtype).removeprefix("torch.")
        offset = " and an offset" if self.offset else ""
        return f"{dtype}{list(self.size)} with strides {self.stride}{offset}"


Copy = Callable[[Tensor], Operand]


class Arguments(NamedTuple):
    """What to call an op with, and the flat memory behind each operand."""

    args: Args
    kwargs: Kwargs
    memories: list[Tensor]


@dataclasses.dataclass(frozen=True)
class Case:
    """A call, copied to the CPU. `args` and `kwargs` view its `operands`, and reach no kernel."""

    op: OpOverload
    args: Args
    kwargs: Kwargs
    operands: dict[int, Operand]  # by the id of the view

    @classmethod
    def of(cls, op: OpOverload, args: Args, kwargs: Kwargs, copy: Copy = Operand.of) -> "Case":
        found = {id(t): t for t in operands.tensors((args, kwargs))}
        copies = {key: copy(t) for key, t in found.items()}
        views = {key: operand.view(operand.memory) for key, operand in copies.items()}
        args, kwargs = operands.map_tensors(lambda t: views[id(t)], (args, kwargs))
        return cls(op, args, kwargs, {id(views[key]): copies[key] for key in found})

    @functools.cached_property
    def named(self) -> Kwargs:
        return operands.bind(self.op, self.args, self.kwargs)

    @property
    def name(self) -> str:
        return operands.name_of(self.op).partition("::")[2]

    def describe_inputs(self) -> str:
        return ", ".join(operand.describe() for operand in list(self.operands.values())[:4])

    def arguments(self, copy: Callable[[Operand], Tensor]) -> Arguments:
        """The call's arguments over new memory, which `copy` makes for each operand."""
        memories = {key: copy(operand) for key, operand in self.operands.items()}
        views = {key: self.operands[key].view(memory) for key, memory in memories.items()}
        args, kwargs = operands.map_tensors(lambda t: views[id(t)], (self.args, self.kwargs))
        return Arguments(args, kwargs, list(memories.values()))

    def varied(self, answer: list[Tensor]) -> "Case":
        """The case with random values wherever the real ones would hide a fault.

        A wrong kernel is right on zeros, so each constant operand is replaced. If the answer is the
        first operand itself, as when nothing needs clipping yet, all of them are, and the first
        one's values reach beyond the call's bounds. What a backward op is given of the forward pass
        must fit together, and is left as it is.
        """
        free = (self.args, self.kwargs)
        if "backward" in self.name:
            free = (self.args[:1], {"weight": self.named.get("weight")})
        first = list(operands.tensors(self.args[:1]))
        is_idle = bool(first and answer) and _is_same(first[0], answer[0])
        spread = {id(t) for t in first if is_idle and self._may_hold_anything(t)}
        replaced = spread | {
            id(t)
            for t in operands.tensors(free)
            if _is_constant(t) or (is_idle and (operands.is_inexact(t) or t.dtype is torch.bool))
        }
        generator = torch.Generator(CPU).manual_seed(0)

        def vary(t: Tensor) -> Operand:
            operand = self.operands[id(t)]
            if id(t) not in replaced:
                return operand
            draws = torch.rand(
                operand.memory.shape, generator=generator, dtype=torch.float32, device=CPU
            )
            if t.dtype is torch.bool:
                values = draws < 0.5
            elif id(t) in spread:
                values = (4 * draws - 2) * self._largest_bound()
            else:
                values = 0.1 + 0.8 * draws  # in most domains
            return operand._replace(memory=values.to(t.dtype))

        return self.of(self.op, self.args, self.kwargs, vary) if replaced else self

    def _may_hold_anything(self, t: Tensor) -> bool:
        """Whether random values are safe in an operand. Integers that are read may be indices."""
        return operands.is_inexact(t) or self.name.endswith("_")

    def _largest_bound(self) -> float:
        numbers = (abs(v) for v in self.named.values() if isinstance(v, (int, float)))
        return min(max([1, *filter(math.isfinite, numbers)]), _LARGEST_BOUND)


def can_hold(value: object) -> bool:
    """Whether every tensor in a value has values in memory, of a dtype that the CPU can compare."""
    return all(t.dtype in _DTYPES and operands.has_values(t) for t in operands.tensors(value))


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.dtype is b.dtype and a.equal(b)


def _is_constant(t: Tensor) -> bool:
    if t.numel() < 2 or not operands.is_inexact(t):
        return False
    return bool((unexpanded(t) == t[(0,) * t.dim()]).all())
