"""The CPU tensors that stand in for the operands of one call, and the way back for its results."""

from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes.hosted.tensor import Hosted
from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import plain_to, without_torch_function
from mpsshim.pytorch.operands import CPU, MPS
from mpsshim.pytorch.subclasses import DATA, storage_of


def is_needed(arguments: Any) -> bool:
    with without_torch_function():
        return any(t.is_mps or isinstance(t, Hosted) for t in operands.tensors(arguments))


class Staging:
    """Gives one call its stand-ins, which are contiguous, since gloo takes memory to be.

    A rank that is alone in its group copies nothing to the CPU. gloo gets uninitialized stand-ins,
    so that it still checks the call, and the inputs go to the outputs where they are.
    """

    def __init__(self, is_alone: bool) -> None:
        self.is_alone = is_alone
        self.nbytes = 0  # that cross between the device and the CPU
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._written: list[tuple[Tensor, Tensor]] = []  # each operand, and its stand-in
        self._results: list[tuple[Tensor, Tensor]] = []  # the same for all that gloo hands back

    def inputs(self, value: Any) -> Any:
        """An argument, with stand-ins for its tensors, which the call only reads."""
        self._inputs += operands.tensors(value)
        with without_torch_function():
            return operands.map_tensors(lambda t: self._stand_in(t, is_read=True), value)

    def results(self, value: Any, is_read: bool, is_written: bool) -> Any:
        """The argument that holds the call's results, with stand-ins for its tensors."""

        def stage(t: Tensor) -> Tensor:
            stand_in = self._stand_in(t, is_read)
            if not is_read:
                self._outputs.append(t)
            if stand_in is not t:
                self._results.append((t, stand_in))
                if is_written and self._carries_values(t):
                    self._written.append((t, stand_in))
                    self.nbytes += operands.nbytes(stand_in) if t.is_mps else 0
            return stand_in

        with without_torch_function():
            return operands.map_tensors(stage, value)

    def write_results(self) -> None:
        """Give the operands their new values, once gloo is done."""
        with without_torch_function():
            if self.is_alone:
                for output, source in zip(self._outputs, self._inputs, strict=False):
                    _write(output, DATA.__get__(source).reshape(output.shape))
            for t, stand_in in self._written:
                _write(t, stand_in)

    def redirect(self, value: Any) -> None:
        """Turn the stand-ins in a future's value, whole or in chunks, into their operands' aliases.

        That is how the reducer, or a callback, finds the result on the device.
        """
        with without_torch_function():
            dense = [pair for pair in self._results if pair[0].layout is torch.strided]
            by_storage = {storage_of(stand_in): t for t, stand_in in dense}
            for part in operands.tensors(value):
                t = by_storage.get(storage_of(part)) if part.layout is torch.strided else None
                if t is not None and part.dtype is t.dtype:
                    alias = DATA.__get__(t)
                    if part.shape != t.shape:
                        start = int(part.storage_offset())
                        alias = alias.reshape(-1).narrow(0, start, part.numel()).view(part.shape)
                    DATA.__set__(part, alias)

    def _carries_values(self, t: Tensor) -> bool:
        return not self.is_alone or t.layout is not torch.strided

    def _stand_in(self, t: Tensor, is_read: bool) -> Tensor:
        is_dense = t.layout is torch.strided
        if not (t.is_mps or (isinstance(t, Hosted) and is_dense and not t.is_contiguous())):
            return t
        if is_dense and not (is_read and self._carries_values(t)):
            return torch.empty(t.shape, dtype=t.dtype, device=CPU)
        layout = {"memory_format": torch.contiguous_format} if is_dense else {}
        copy = plain_to(t.detach(), CPU, copy=True, **layout)
        self.nbytes += operands.nbytes(copy) if t.is_mps else 0
        return copy


def _write(target: Tensor, values: Tensor) -> None:
    """Write as gloo does: autograd sees nothing, and an inference tensor is no exception."""
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if target.layout is torch.strided:
            DATA.__get__(target).copy_(values)
        else:
            target.copy_(plain_to(values, MPS))
