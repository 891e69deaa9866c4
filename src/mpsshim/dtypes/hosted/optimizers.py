"""Update hosted parameters with the CPU's own code, so that the result is the CPU's, and as quick.

Each of torch's optimizers gathers its tensors into lists and calls one function. That function
makes dozens of small ops a parameter, and in its `foreach` and `fused` forms reads devices in C++.
"""

import operator
import sys
from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes import modes
from mpsshim.dtypes.hosted import shared_values, transfers
from mpsshim.dtypes.hosted.tensor import Hosted, host, is_hosted
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import operands
from mpsshim.pytorch.operands import Args, Kwargs
from mpsshim.pytorch.subclasses import without_subclasses
from mpsshim.recording.float64_work import count_op


def install(edits: Edits) -> None:
    for optimizer in vars(torch.optim).values():
        if isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer):
            module = sys.modules[optimizer.step.__module__]
            name = module.__name__.rpartition(".")[2].lstrip("_")
            edits.wrap_if_present(module, name, _update)
    edits.wrap(torch.optim.Optimizer, "load_state_dict", _load_state)


def _update(update: Function, /, *args: Any, **kwargs: Any) -> Any:
    parameters = args[0] if args else kwargs.get("params", ())
    hosted = [is_hosted(p) for p in parameters]
    if not any(hosted):
        return update(*args, **kwargs)
    with shared_values.in_step(parameters):
        for wanted in set(hosted):
            rows = [index for index, is_it in enumerate(hosted) if is_it == wanted]
            _update_rows(update, args, kwargs, rows, len(hosted), on_cpu=wanted)
    return None


def _update_rows(
    update: Function, args: Args, kwargs: Kwargs, rows: list[int], length: int, on_cpu: bool
) -> None:
    """Update some of the parameters. A list with an item for each is cut down to theirs."""
    columns: list[tuple[list[Any], list[Any]]] = []

    def fetched(value: Any) -> Any:
        is_on_device = on_cpu and type(value) is Tensor and value.is_mps
        return transfers.download(value) if is_on_device else value

    def selected(value: Any) -> Any:
        if not (isinstance(value, list) and len(value) == length):
            return fetched(value)
        columns.append((value, [fetched(value[row]) for row in rows]))
        return columns[-1][1]

    with without_subclasses():
        own_args = tuple(map(selected, args))
        own_kwargs = {name: selected(value) for name, value in kwargs.items()}
        if on_cpu:
            update(*own_args, **own_kwargs)
            count_op(operands.nbytes([part for _, part in columns[:1]]))
    if not on_cpu:
        update(*own_args, **own_kwargs)
    for column, part in columns:
        if len(part) == length and all(map(operator.is_, column, part)):
            continue
        for row, new in zip(rows, part, strict=True):
            old = column[row]
            if old is None and new is not None:  # SGD makes its momentum buffers here
                column[row] = host(new) if on_cpu else new
            elif old is not new and not isinstance(old, Hosted):  # a step count on the device
                old.copy_(new)


def _load_state(load: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Load the state of a hosted parameter as hosted, whatever the mode is now."""
    if not any(map(is_hosted, operands.tensors(optimizer.param_groups))):
        return load(optimizer, *args, **kwargs)
    with modes.float64("exact"):
        result = load(optimizer, *args, **kwargs)
    for parameter, state in optimizer.state.items():
        if is_hosted(parameter):  # a float32 one, such as a sparse embedding table
            for name, value in state.items():
                if type(value) is Tensor and value.is_mps and value.dim():
                    state[name] = host(transfers.download(value))
    return result
