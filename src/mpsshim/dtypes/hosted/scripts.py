"""Run a TorchScript call that involves exact float64 on the CPU, and host or upload its results.

The interpreter calls ops from C++, where a hosted tensor is a CPU tensor. So the whole call runs
there, with CPU copies standing in for the arguments and the module's state that are on the device.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from mpsshim.base import locks
from mpsshim.dtypes import modes, narrowing
from mpsshim.dtypes.damage import checked_cast
from mpsshim.dtypes.hosted import placement, shared_values, transfers
from mpsshim.dtypes.hosted.tensor import Hosted, host
from mpsshim.dtypes.request import DOUBLES
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, operands, scripts
from mpsshim.pytorch.internals import OpOverload, plain_to
from mpsshim.pytorch.mapping import Convert
from mpsshim.pytorch.operands import Args, Kwargs
from mpsshim.pytorch.scripts import Facts, Path
from mpsshim.pytorch.subclasses import without_subclasses
from mpsshim.recording import events, float64_work

ALL_ON_CPU = "a TorchScript call with float64 ran on the CPU, its float32 work too"
NARROWED = "float64 became float32 in a TorchScript call, which refuses float64 beside float32"

# Held from reading a module's state until it is put back: stand-ins must not be taken for it.
state_lock = locks.new_lock()
_replaced: dict[Callable[[], None], int] = {}  # what puts a state back, and the thread that will


def install(edits: Edits) -> None:
    internals.require("TorchScript")
    edits.wrap(*scripts.DEEPCOPY, _deepcopy)


def run(call: Function, owner: Any, facts: Facts, args: Args, kwargs: Kwargs) -> Any:
    """Make `call(*args, **kwargs)`, a script with these facts and, if it is a method, an owner."""
    float64_work.note_float64(modes.chooser())
    with without_subclasses(), state_lock if facts.attributes else contextlib.nullcontext():
        state = {path: scripts.read(owner, path) for path in facts.attributes}
        found = [*operands.tensors((args, kwargs, state)), *facts.constants]

        def attempt(stand_in_for: Convert) -> Any:
            with shared_values.in_step(found):
                return _run_on_stand_ins(call, owner, facts, state, args, kwargs, stand_in_for)

        try:
            return attempt(transfers.on_cpu)
        except RuntimeError as error:
            doubles = [t for t in found if isinstance(t, Hosted) and t.dtype in DOUBLES]
            if not (doubles and any(t.is_mps and operands.is_inexact(t) for t in found)):
                raise
            refusal = error
        try:
            result = attempt(_narrowed_on_cpu)
        except RuntimeError:
            raise refusal from None
        float64_work.record_narrowed(NARROWED, operands.nbytes(doubles))
        return result


def _narrowed_on_cpu(t: Tensor) -> Tensor:
    is_double = isinstance(t, Hosted) and t.dtype in DOUBLES
    return checked_cast(t, narrowing.stand_in(t.dtype)) if is_double else transfers.on_cpu(t)


def _run_on_stand_ins(
    call: Function,
    owner: Any,
    facts: Facts,
    state: dict[Path, Any],
    args: Args,
    kwargs: Kwargs,
    stand_in_for: Convert,
) -> Any:
    stand_ins: dict[int, Tensor] = {}
    originals: dict[int, Tensor] = {id(t): t for t in facts.constants}

    def send(t: Tensor) -> Tensor:
        if id(t) not in stand_ins:
            stand_ins[id(t)] = stand_in = stand_in_for(t)
            originals[id(stand_in)] = t
        return stand_ins[id(t)]

    def receive(t: Tensor) -> Tensor:
        return originals[id(t)] if id(t) in originals else placement.host_or_upload(t)

    sent_args, sent_kwargs, sent_state = operands.map_tensors(send, (args, kwargs, state))
    copies = [t for t in stand_ins.values() if originals[id(t)] is not t]
    mode = _OnCpu()
    names_mps = facts.names_mps or any(map(operands.names_mps, (*args, *kwargs.values())))
    is_watched = copies or names_mps or any(t.is_mps for t in facts.constants)
    watching = mode if is_watched else contextlib.nullcontext()
    with _state_replaced(owner, state, sent_state, receive), watching:
        result = call(*sent_args, **sent_kwargs)
    for copy in copies:
        _write_back(originals[id(copy)], copy, mode)
    float64_work.count_op(operands.nbytes(result))
    if any(originals[id(copy)].is_mps for copy in copies):
        advice = "script the float32 parts by themselves"
        events.record(
            float64_work.PATCH, "cpu", ALL_ON_CPU, advice=advice, message="float64-on-cpu"
        )
    return _placed(result, facts.cpu_results, receive)


@contextlib.contextmanager
def _state_replaced(
    owner: Any, state: dict[Path, Any], sent: dict[Path, Any], receive: Convert
) -> Iterator[None]:
    """Give a module its stand-ins for a while. What the script assigns is hosted or uploaded."""
    changed = {path: value for path, value in sent.items() if value is not state[path]}

    def put_back() -> None:
        for path in changed:
            scripts.write(owner, path, state[path])

    _replaced[put_back] = threading.get_ident()
    try:
        for path, value in changed.items():
            scripts.write(owner, path, value)
        yield
    finally:
        try:
            for path in state:
                left = scripts.read(owner, path)
                if (restored := operands.map_tensors(receive, left)) is not left:
                    scripts.write(owner, path, restored)
        finally:
            del _replaced[put_back]


def _end_abandoned_calls() -> None:
    """In a forked child, take the stand-ins out of the modules that other threads were running."""
    for put_back, thread in reversed(list(_replaced.items())):
        if thread != threading.get_ident():
            del _replaced[put_back]
            put_back()


locks.after_fork(_end_abandoned_calls)


def _write_back(original: Tensor, copy: Tensor, mode: "_OnCpu") -> None:
    """Pass on a write to a stand-in, with its history unless, like a statistic's, it has none."""
    if any(operands.share_memory(copy, target) for target in mode.written):
        keeps_history = copy.requires_grad and not (original.is_leaf and original.requires_grad)
        value = plain_to(copy, original.dtype)
        if keeps_history:
            operands.write(original, value)
        else:
            operands.write(original.data, value.detach())
        if original.is_mps:
            transfers.count_upload(original)


def _placed(result: Any, on_cpu: tuple[bool, ...], receive: Convert) -> Any:
    """Host or upload the results, except those that the script has itself moved to the CPU."""
    parts = result if isinstance(result, tuple) and len(result) == len(on_cpu) else (result,)
    staying = [part for part, stays in zip(parts, on_cpu, strict=False) if stays]
    kept = {id(t) for t in operands.tensors(staying)}

    def place(t: Tensor) -> Tensor:
        if id(t) not in kept:
            return receive(t)
        return t.clone() if isinstance(t, Hosted) else t

    return operands.map_tensors(place, result)


class _OnCpu(scripts.ScriptMode):
    """Sends to the CPU what a graph puts on `mps` by name, and notes which tensors are written."""

    def __init__(self) -> None:
        super().__init__()
        self.written: list[Tensor] = []

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = operands.map_tensors(transfers.on_cpu, (args, kwargs))  # a graph's constants
        kwargs = {name: operands.for_cpu(value) for name, value in kwargs.items()}
        self.written += operands.targets(op, args, kwargs) + operands.side_outputs(op, args, kwargs)
        return op(*args, **kwargs)


def _deepcopy(deepcopy: Function, module: Any, /, *args: Any) -> Any:
    """Copy a scripted module, and host the tensors that C++ has copied without their class."""
    copy = deepcopy(module, *args)
    before, after = (scripts.attributes_of(scripts.compiled_module(m)) for m in (module, copy))
    for original, copied in zip(operands.tensors(before), operands.tensors(after), strict=True):
        if isinstance(original, Hosted):
            host(copied)
    return copy
