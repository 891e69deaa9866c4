"""Which calls are worth checking."""

import functools

import torch
from torch import Tensor

from mpsshim.pytorch.internals import OpOverload, schema_of
from mpsshim.pytorch.operands import Args

FIRST_CALLS = 3  # of each pattern; after these, calls 64, 128, 256, ... are checked
_MOST_PATTERNS = 100_000
# Their results are uninitialised memory, or no tensors.
_NO_VALUES = ("empty", "new_empty", "resize", "_resize", "set_", "_local_scalar", "record_stream")
_READS_STORAGE = ("as_strided",)  # outside the tensors that they are given
# What a forward kernel saved for these differs between backends.
_BACKEND_SPECIFIC = ("native_batch_norm_backward", "log_sigmoid_backward", "_embedding_bag")


class Sampler:
    """Counts calls by op and by the dtype, shape and strides of the tensors."""

    def __init__(self) -> None:
        self._calls: dict[tuple[object, ...], int] = {}

    def wants(self, op: OpOverload, args: Args) -> bool:
        pattern: list[object] = [id(op)]
        for arg in args:
            if type(arg) is list and arg:
                arg = arg[0]
            if isinstance(arg, Tensor) and arg.layout is torch.strided and not arg.is_nested:
                pattern += (arg.dtype, arg.shape, arg.stride(), arg.is_mps)
        key = tuple(pattern)
        count = self._calls[key] = self._calls.get(key, 0) + 1
        if count <= FIRST_CALLS:
            if len(self._calls) > _MOST_PATTERNS:
                self._calls.clear()
            return True
        return is_spot_check(count)


def is_spot_check(count: int) -> bool:
    is_power_of_two = count.bit_count() == 1
    return count >= 64 and is_power_of_two


@functools.cache
def computes_values(op: OpOverload) -> bool:
    """Whether it does more than allocate or view memory."""
    if not isinstance(op, OpOverload) or op.is_view or torch.Tag.inplace_view in op.tags:
        return False
    return not (
        op.namespace == "aten" and schema_of(op).name.removeprefix("aten::").startswith(_NO_VALUES)
    )


@functools.cache
def can_check(op: OpOverload) -> bool:
    """Whether an op that computes values can be run again, and would give the same."""
    if op.namespace not in ("aten", "torchvision"):
        return False  # another package's op may have effects that must not happen twice
    name = schema_of(op).name.partition("::")[2]
    return not (
        torch.Tag.nondeterministic_seeded in op.tags
        or any(argument.name == "generator" for argument in schema_of(op).arguments)
        or name.startswith(_READS_STORAGE + _BACKEND_SPECIFIC)
    )
