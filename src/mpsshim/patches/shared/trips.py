"""Run one call on the CPU and bring its results back."""

import time
from typing import Any

import torch
from torch import Tensor

from ... import callsites, events, settings
from ...exceptions import StrictError
from . import conversion, operands
from .operands import CPU, MPS, Args, Kwargs


def on_cpu(
    function: Any, args: Args, kwargs: Kwargs, patch: str, why: str, asked: bool = False
) -> Any:
    """`function` is an op or a Python function. Each tensor crosses once each way, at most."""
    name = operands.name_of(function)
    if not asked and settings.strict("cpu"):
        file, line = callsites.locate()[0]
        raise StrictError(f"MPSSHIM_STRICT=cpu: {name} at {file}:{line} needs the CPU ({why})")
    started = time.perf_counter()
    outputs = {id(t) for t in operands.outputs(function, args, kwargs)}
    outputs -= {id(t) for t in operands.tensors(args)}
    copies: dict[int, Tensor] = {}

    def fetch(t: Tensor) -> Tensor:
        if t.is_mps and id(t) not in copies:
            copies[id(t)] = torch.empty_like(t, device=CPU) if id(t) in outputs else t.cpu()
        return copies.get(id(t), t)

    def for_cpu(value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return cpu_generator(value)
        return CPU if isinstance(value, torch.device) else operands.map_tensors(fetch, value)

    result = function(*map(for_cpu, args), **{key: for_cpu(v) for key, v in kwargs.items()})
    written = {}
    for target in operands.targets(function, args, kwargs):
        if id(target) in copies:
            operands.write(target, copies[id(target)])
        written[id(fetch(target))] = target
    for target in _side_outputs(function, args, kwargs):
        if id(fetch(target)) not in written:
            target.data.copy_(fetch(target))

    def send(t: Tensor) -> Tensor:
        if id(t) in written:
            return written[id(t)]
        has_no_mps_form = t.layout is not torch.strided or t.is_quantized or t.is_nested
        return t if has_no_mps_form else conversion.move(t, MPS, patch)

    result = operands.map_tensors(send, result)
    size = operands.nbytes(([t for key, t in copies.items() if key not in outputs], result))
    seconds = time.perf_counter() - started
    events.record(patch, "cpu", f"{name} ran on the CPU ({why})", nbytes=size, seconds=seconds)
    return result


def cpu_generator(generator: torch.Generator) -> torch.Generator:
    """For an MPS generator, a CPU one that it seeds, so that draws stay reproducible."""
    if generator.device.type != "mps":
        return generator
    seed = torch.randint(2**62, (), generator=generator, device=MPS)
    return torch.Generator().manual_seed(int(seed))


def _side_outputs(function: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    if not hasattr(function, "_schema") or "backward" in function._schema.name:
        return []
    bound = operands.bind(function, args, kwargs)
    return list(operands.tensors([bound.get(name) for name in operands.SIDE_OUTPUTS]))
