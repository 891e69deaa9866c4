"""Make a call on stand-ins for its operands: move or copy, call, write back, restore identity."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from mpsshim.patching.proxies import Function
from mpsshim.pytorch import operands
from mpsshim.pytorch.operands import Args, Kwargs

Convert = Callable[[Tensor], Tensor]


def call_on_copies(
    function: Function,
    args: Args,
    kwargs: Kwargs,
    send: Convert,
    *,
    receive: Convert | None = None,
    adapt: Callable[[Any], Any] | None = None,
    via: Function | None = None,
    write_back: Callable[[Tensor], None] | None = None,
) -> Any:
    """Call `function` with `send(t)` for each tensor `t`, as if it had been given the originals.

    Each tensor is sent once. Whatever the call writes to a copy is written to the original, and
    where the call returns a written copy the caller gets the original. Other tensors in the result
    pass through `receive`. `adapt` replaces arguments that are not tensors, such as a device, and
    `via` is called in place of `function`, whose signature it has. A caller that keeps its copies
    can take each written one in `write_back`, instead of having it written.
    """
    copies: dict[int, Tensor] = {}

    def copy_of(t: Tensor) -> Tensor:
        if id(t) not in copies:
            copies[id(t)] = send(t)
        return copies[id(t)]

    sent_args, sent_kwargs = operands.map_tensors(copy_of, (args, kwargs))
    if adapt is not None:
        sent_args = tuple(map(adapt, sent_args))
        sent_kwargs = {name: adapt(value) for name, value in sent_kwargs.items()}
    result = (via or function)(*sent_args, **sent_kwargs)

    originals: dict[int, Tensor] = {}
    for target in operands.targets(function, args, kwargs):
        copy = copies[id(target)]
        if write_back is not None:
            write_back(copy)
        elif copy is not target and id(copy) not in originals:
            operands.write(target, copy)
        originals[id(copy)] = target
    for statistics in operands.side_outputs(function, args, kwargs):
        copy = copies[id(statistics)]
        if write_back is not None:
            write_back(copy)
        elif copy is not statistics and id(copy) not in originals:
            operands.write(statistics.data, copy.detach())  # the op itself counts no write

    def restored(t: Tensor) -> Tensor:
        if id(t) in originals:
            return originals[id(t)]
        return t if receive is None else receive(t)

    return operands.map_tensors(restored, result)


def call_by_rows(function: Function, args: Args, call_row: Callable[[Args], Any]) -> Any:
    """Make a `_foreach` call one tensor at a time. Each row has lists of one."""
    count = next(len(arg) for arg in args if isinstance(arg, (list, tuple)) and arg)
    results = [
        call_row(tuple(a[index : index + 1] if isinstance(a, (list, tuple)) else a for a in args))
        for index in range(count)
    ]
    return args[0] if function.__name__.endswith("_") else tuple(result[0] for result in results)
