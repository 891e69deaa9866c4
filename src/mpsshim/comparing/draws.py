"""Give every run the same random numbers, whatever the device and the dtype.

Each draw is made on the CPU in float64. Its seed comes from its generator's seed, the step, and how
many draws of its kind and size that step has had. So an extra draw in one run moves few others.
"""

import functools
import hashlib
import itertools
import random
import tempfile
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpsshim.dtypes.request import double_of
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, kernels, mapping, operands, schemas
from mpsshim.pytorch.internals import OpOverload, plain_to
from mpsshim.pytorch.operands import CPU

_STATES_KEPT = 2048
_BELOW_ONE = ("aten::uniform_", "aten::_sample_dirichlet")  # rounding must not make them 1


class _Position(NamedTuple):
    """How far a generator has come since it was seeded."""

    step: int = 0  # of its last draw
    steps_drawn_in: int = 0
    turns: dict[tuple[str, int], int] = {}  # noqa: RUF012 - never written


class _Thread(threading.local):
    is_drawing = False


class Draws:
    """A generator's real state is only a name for its position, so that seeding it again, or
    restoring its state as checkpointing does, repeats the draws."""

    def __init__(self, current_step: Callable[[], int]) -> None:
        self._current_step = current_step
        self._positions: dict[int, _Position] = {}
        self._thread = _Thread()

    def install(self, edits: Edits) -> None:
        for name in _random_overloads():
            kernels.intercept_on_every_device(edits, name, self._draw)
        kernels.intercept_on_every_device(edits, "aten::native_dropout", _dropout)
        edits.wrap(internals.NATIVE_FUNCTIONS, "lstm", _lstm)
        _seed_what_the_program_does_not(edits)

    def _draw(self, op: OpOverload, native: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = list(operands.tensors((args, kwargs)))
        with internals.without_torch_function():
            if self._thread.is_drawing or not all(map(operands.has_values, given)):
                return native(*args, **kwargs)
            self._thread.is_drawing = True
            try:
                return self._draw_on_cpu(op, operands.bind(op, args, kwargs), given)
            finally:
                self._thread.is_drawing = False

    def _draw_on_cpu(self, op: OpOverload, named: dict[str, Any], given: list[Tensor]) -> Any:
        name, first = operands.name_of(op), given[0]
        seed = self._next_seed(named.get("generator"), (name, first.numel()))
        named["generator"] = torch.Generator(CPU).manual_seed(seed)
        originals: dict[int, Tensor] = {}

        def widened(t: Tensor) -> Tensor:
            options = {"copy": True, "memory_format": torch.contiguous_format}
            wide = plain_to(plain_to(t.detach(), CPU), double_of(t.dtype), **options)
            originals[id(wide)] = t
            return wide

        def like(t: Tensor, wide: Tensor) -> Tensor:
            cast = plain_to(wide, t.dtype) if operands.is_inexact(wide) else wide
            if name in _BELOW_ONE and cast.is_floating_point() and named.get("to", 1) == 1:
                cast = cast.clamp(max=1 - torch.finfo(cast.dtype).eps / 2)
            return plain_to(cast, t.device)

        def write_back(wide: Tensor) -> None:
            operands.write(originals[id(wide)], like(originals[id(wide)], wide))

        receive = functools.partial(like, first)
        return mapping.call_on_copies(
            op, (), named, widened, receive=receive, write_back=write_back
        )

    def _next_seed(self, passed: torch.Generator | None, kind: tuple[str, int]) -> int:
        generator = passed or torch.default_generator

        def state() -> int:
            return hash(
                (passed is None, internals.TensorBase.numpy(generator.get_state()).tobytes())
            )

        step, rounds, turns = self._positions.get(state(), _Position())
        if step != self._current_step():
            step, rounds, turns = self._current_step(), rounds + 1, {}
        turns = {**turns, kind: turns.get(kind, 0) + 1}
        torch.ops.aten.empty([1], device=generator.device).uniform_(generator=generator)
        self._positions[state()] = _Position(step, rounds, turns)
        if len(self._positions) > _STATES_KEPT:
            del self._positions[next(iter(self._positions))]
        words = repr((generator.initial_seed(), rounds, kind, turns[kind]))
        return int.from_bytes(hashlib.sha256(words.encode()).digest()[:7], "big")


@functools.cache
def _random_overloads() -> list[str]:
    """Those with a kernel of their own. The others, factories among them, call these."""
    names = (
        n for op in schemas.op_names(r"Generator\? ") for n in kernels.overloads(f"aten::{op}")
    )
    return [
        name
        for name in names
        if any(kernels.has_kernel(name, key) for key in (internals.Key.CPU, internals.Key.MPS))
        and {"generator"}
        == {"generator", "device"} & set(kernels.input_names(kernels.resolve(name)))
    ]


def _dropout(op: OpOverload, native: Function, x: Tensor, p: float, train: bool | None) -> Any:
    """Draw the mask as the CPU's `dropout` does, which does not use this op."""
    if train is False or not 0 < p < 1:
        return native(x, p, train)
    with internals.without_torch_function():
        kept = torch.empty_like(x).bernoulli_(1 - p)
        return x * (kept / (1 - p)), kept != 0


def _lstm(lstm: Function, /, *args: Any) -> Any:
    """Run an LSTM with dropout a layer at a time: the GPU's kernel draws its masks by itself."""
    if isinstance(args[1], Tensor):  # a packed sequence, whose layers are separate already
        return lstm(*args)
    x, (h, c), weights, has_biases, layers, dropout, train, is_both_ways, batch_first = args
    if not (dropout and train and layers > 1):
        return lstm(*args)
    count, states = len(weights) // layers, []
    for layer, hidden in enumerate(zip(h.chunk(layers), c.chunk(layers), strict=True)):
        x = torch.dropout(x, dropout, True) if layer else x
        own = weights[layer * count : (layer + 1) * count]
        x, *state = lstm(x, hidden, own, has_biases, 1, 0.0, train, is_both_ways, batch_first)
        states.append(state)
    return x, *map(torch.cat, zip(*states, strict=True))


def _seed_what_the_program_does_not(edits: Edits) -> None:
    """Seed the global generators, and count out the seeds that would come from the system."""
    seeds, numpys_seeds = itertools.count(20_260_000), itertools.count(20_270_000)

    def seed_python(seed: Function, /, *args: Any, **kwargs: Any) -> Any:
        owner = args[:1] if args and isinstance(args[0], random.Random) else ()
        given = args[len(owner)] if args[len(owner) :] else kwargs.get("a")
        return seed(*owner, next(seeds)) if given is None else seed(*args, **kwargs)

    tempfile.mktemp()  # `tempfile` seeds itself at its first use, which only one run would make
    torch.manual_seed(next(seeds))
    np.random.seed(next(seeds))
    random.seed(next(seeds))
    edits.wrap(torch, "seed", lambda _: torch.manual_seed(next(seeds)).initial_seed())
    edits.wrap(random, "seed", seed_python)
    edits.wrap(random.Random, "seed", seed_python)
    edits.set(np.random.bit_generator, "randbits", lambda bits: next(numpys_seeds))
