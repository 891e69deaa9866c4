"""Sort calls into patterns, within which a kernel behaves alike, and say when one is due a check."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from mpsshim.pytorch import internals, operands
from mpsshim.pytorch.internals import OpOverload, schema_of
from mpsshim.pytorch.operands import Args, Kwargs

FIRST_CALLS = 3  # of each pattern; after these, calls 64, 128, 256, ... are checked
_FIRST_SPOT_CHECK = 64
_MOST_EARLY_CHECKS = 16  # until a pattern has had these, each new signature is checked too
_MOST_SIGNATURES = 100_000
_SMALL = 8  # up to this, each size and each integer argument is a class of its own
# How `torch.tensor` and `from_numpy` show their result to a mode.
FROM_DATA = torch.ops.aten.lift_fresh.default
# Their results are uninitialised memory, views that their schemas do not declare, or no tensors.
_NO_VALUES = (
    *("empty", "new_empty", "resize", "_resize", "set_", "record_stream"),
    *("_unsafe_view", "unsafe_split"),
)
# Views, or else copies. Only without autograd does a mode see them, instead of their parts.
_MAY_COPY = ("aten::contiguous", "aten::flatten", "aten::ravel", "aten::reshape", "aten::to")
_READS_STORAGE = ("as_strided",)  # outside the tensors that they are given
_PLAIN = (bool, int, str, type(None), torch.dtype, torch.device, torch.memory_format, torch.layout)
_PLAIN_TYPES = frozenset(_PLAIN)


class Pattern:
    """The calls of one op whose dtypes, layouts, offsets, sizes and options are of the same classes.

    Those of a backward pass are apart, so that the forward pass does not use up their checks.
    """

    __slots__ = ("_calls", "_due", "_is_new", "can_be_judged", "checks", "remedy")

    def __init__(self, can_be_judged: bool = True) -> None:
        self.can_be_judged = can_be_judged
        self._calls = self._due = self.checks = 0
        self._is_new = False
        self.remedy: Any = None

    @property
    def has_unchecked_calls(self) -> bool:
        """Whether a call like the present one went unchecked."""
        return self.checks >= FIRST_CALLS and self._calls > self.checks + 1 and not self._is_new

    def count_call(self) -> bool:
        """Count a call, and say whether it is to be checked."""
        self._calls += 1
        return self._calls >= self._due

    def count_check(self) -> None:
        self.checks += 1
        self._is_new = False
        if self.checks >= FIRST_CALLS:
            self._due = max(_FIRST_SPOT_CHECK, 1 << self._calls.bit_length())

    def check_next_call(self) -> None:
        self._due = 0

    def count_signature(self) -> None:
        """Note a new exact signature, since a fault can begin at any size or offset in a class."""
        if self.checks < _MOST_EARLY_CHECKS:
            self._due, self._is_new = 0, True


class Patterns:
    """Finds a call's pattern by its exact signature, which is quick, or else by its classes."""

    def __init__(self) -> None:
        self._by_signature: dict[tuple[object, ...], Pattern | None] = {}
        self._by_class: dict[tuple[object, ...], Pattern] = {}

    def of(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Pattern | None:
        """The call's pattern; None if it has nothing to do with MPS."""
        parts: list[object] = [id(op), internals.is_in_backward()]
        try:
            _describe(args, parts)
            if kwargs:
                parts += kwargs
                _describe(kwargs.values(), parts)
            return self._by_signature[tuple(parts)]
        except KeyError:
            pattern = self._classify(op, args, kwargs)
        except (RuntimeError, TypeError):  # it has no strides, or its sizes are symbolic
            is_on_mps = any(t.is_mps for t in operands.tensors((args, kwargs)))
            return Pattern(can_be_judged=False) if is_on_mps else None
        if pattern is not None:
            pattern.count_signature()
        if len(self._by_signature) > _MOST_SIGNATURES:
            self._by_signature.clear()
        self._by_signature[tuple(parts)] = pattern
        return pattern

    def check_all_again(self) -> None:
        for pattern in list(self._by_class.values()):
            pattern.check_next_call()

    def _classify(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Pattern | None:
        found = list(operands.tensors((args, kwargs)))
        on_mps = any(t.is_mps for t in found) or operands.names_mps(kwargs.get("device"))
        layouts = {kwargs.get("layout") or torch.strided, *(t.layout for t in found)}
        if not on_mps or op is FROM_DATA:
            return None
        if not (can_rerun(op) and layouts == {torch.strided}):
            return Pattern(can_be_judged=False)
        classes = (*map(_class_of, args), *kwargs, *map(_class_of, kwargs.values()))
        key = (id(op), internals.is_in_backward(), *classes)
        return self._by_class.setdefault(key, Pattern())


def _describe(values: Any, parts: list[object]) -> None:
    """Describe a call's values. For speed the commonest types come first, and `isinstance` last."""
    for value in values:
        kind = type(value)
        if kind in _PLAIN_TYPES:
            parts.append(value)
        elif kind is float:
            parts.append(_float_class(value))
        elif kind is list:
            parts.append(kind)
            _describe(value, parts)
        elif kind is Tensor or kind is Parameter or isinstance(value, Tensor):
            offset = value.storage_offset()
            parts += value.dtype, value.shape, value.stride(), value.is_mps, value.is_conj()
            parts.append(offset and 4 * offset.bit_length() + offset % 4)
        else:
            parts.append(kind)


def _class_of(value: Any) -> object:
    if isinstance(value, Tensor):
        offset, sizes = value.storage_offset(), (*value.shape, value.numel())
        where = (value.is_mps, value.is_conj(), offset and 4 + offset % 4)
        return value.dtype, where, _layout_class(value), *map(_size_class, sizes)
    if isinstance(value, list):
        return tuple(map(_class_of, value))
    if type(value) is int:
        return value < 0, _size_class(abs(value))
    if isinstance(value, float):
        return _float_class(value)
    return value if isinstance(value, _PLAIN) else type(value)


def _size_class(n: int) -> object:
    """Class a size by its power of two and a vector's remainder, at which kernels change method."""
    return n if n <= _SMALL else (n.bit_length(), n.bit_count() == 1, n % 2 == 0, n % 4 == 0)


def _float_class(x: float) -> object:
    """Zero, one, or the sign and the order of magnitude in base 16."""
    return x if x == 0 or x == 1 else (x < 0, math.frexp(x)[1] >> 2, math.isfinite(x))


def _layout_class(t: Tensor) -> tuple[object, ...]:
    """The dimensions from the fastest, and for each whether it repeats, overlaps, or leaves gaps."""
    described, dense = [], 1
    for stride, dim in sorted((t.stride(d), d) for d in range(t.dim()) if t.size(d) > 1):
        described.append((dim, stride == 0, stride < dense, stride > dense))
        dense = stride * t.size(dim) or dense
    return tuple(described)


@functools.cache  # which also keeps the op alive, so that its id stays its own
def computes_values(op: OpOverload) -> bool:
    """Whether it brings in data, or does more than allocate or view memory."""
    if not isinstance(op, OpOverload) or op.is_view or torch.Tag.inplace_view in op.tags:
        return op is FROM_DATA
    return not (
        op.namespace == "aten" and schema_of(op).name.removeprefix("aten::").startswith(_NO_VALUES)
    )


@functools.cache
def may_copy(op: OpOverload) -> bool:
    return isinstance(op, OpOverload) and schema_of(op).name in _MAY_COPY


def can_rerun(op: OpOverload) -> bool:
    """Whether the op may run twice. Another package's may have effects that must not."""
    name = schema_of(op).name.partition("::")[2]
    is_known = op.namespace in ("aten", "torchvision") and op is not FROM_DATA
    return is_known and not name.startswith(_READS_STORAGE)


def is_random(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    """Whether this call draws random numbers, which attention with no dropout does not."""
    named = operands.bind(op, args, kwargs)
    if torch.Tag.nondeterministic_seeded not in op.tags and "generator" not in named:
        return False
    has_no_dropout = named.get("dropout_p", named.get("dropout")) == 0
    return not (has_no_dropout or named.get("train", named.get("training")) is False)
