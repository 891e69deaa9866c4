"""One call, copied to the CPU with its operands' layouts, so that it can be made again anywhere."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mpsshim.pytorch import internals, operands
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import CPU, Args, Kwargs

# A slice of a whole data set is copied without all the memory before it and between its rows.
_LONGEST_OFFSET = 1024
_MOST_GAPS = 2**22
_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(
        torch.float16,
        torch.bfloat16,
        torch.float32,
        torch.float64,
        torch.complex64,
        torch.complex128,
    ),
}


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
        if _span(size, stride) > 4 * t.numel() + _MOST_GAPS:
            stride = torch.empty(size, device="meta").stride()
        if offset > _LONGEST_OFFSET:
            offset = _LONGEST_OFFSET + offset % 64
        memory = torch.ones(offset + _span(size, stride), dtype=t.dtype, device=CPU)
        operand = cls(memory, size, stride, offset, t.is_mps)
        target = unexpanded(operand.view(memory))
        target.copy_(t.detach()[tuple(map(slice, target.shape))].cpu())
        return operand

    def view(self, memory: Tensor) -> Tensor:
        return memory.as_strided(self.size, self.stride, self.offset)

    def describe(self) -> str:
        dtype = str(self.memory.dtype).removeprefix("torch.")
        offset = " and an offset" if self.offset else ""
        return f"{dtype}{list(self.size)} with strides {self.stride}{offset}"


class Arguments(NamedTuple):
    """What to call an op with, and the flat memory behind each operand."""

    args: Args
    kwargs: Kwargs
    memories: list[Tensor]


@dataclasses.dataclass(frozen=True)
class Case:
    """`args` and `kwargs` hold a view for each of `operands`, and are never given to a kernel."""

    op: OpOverload
    args: Args
    kwargs: Kwargs
    operands: dict[int, Operand]  # by the id of the view

    @classmethod
    def of(cls, op: OpOverload, args: Args, kwargs: Kwargs) -> "Case":
        return cls._made(op, args, kwargs, Operand.of)

    @classmethod
    def _made(
        cls, op: OpOverload, args: Args, kwargs: Kwargs, copy: Callable[[Tensor], Operand]
    ) -> "Case":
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

    def varied(self) -> "Case":
        """The case with random values in each constant operand: a wrong kernel is right on zeros.

        What a backward op is given of the forward pass must fit together, and is left as it is.
        """
        free = (self.args, self.kwargs)
        if "backward" in self.name:
            free = (self.args[:1], {"weight": self.named.get("weight")})
        constant = {id(t) for t in operands.tensors(free) if _is_constant(t)}
        generator = torch.Generator(CPU).manual_seed(0)

        def vary(t: Tensor) -> Operand:
            operand = self.operands[id(t)]
            if id(t) not in constant:
                return operand
            values = torch.rand(operand.memory.shape, generator=generator, device=CPU)
            return operand._replace(memory=(0.1 + 0.8 * values).to(t.dtype))  # in most domains

        return self._made(self.op, self.args, self.kwargs, vary) if constant else self


def can_hold(value: object) -> bool:
    """Whether every tensor in a value has values in memory, of a dtype that the CPU can compare."""
    return all(
        t.dtype in _DTYPES and operands.has_values(t) and not internals.is_zero_tensor(t)
        for t in operands.tensors(value)
    )


def unexpanded(t: Tensor) -> Tensor:
    """The part of a tensor in which no element is repeated by a stride of zero."""
    return t[tuple(slice(None if stride else 1) for stride in t.stride())]


def _span(size: tuple[int, ...], stride: tuple[int, ...]) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True)) if all(size) else 0


def _is_constant(t: Tensor) -> bool:
    if t.numel() < 2 or not operands.is_inexact(t):
        return False
    return bool((unexpanded(t) == t[(0,) * t.dim()]).all())
