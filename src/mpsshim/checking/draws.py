"""Tell whether random values can have come from the distribution that was asked for."""

import math

import torch
from torch import Tensor

from mpsshim.checking import transfers
from mpsshim.checking.case import Case
from mpsshim.pytorch import operands
from mpsshim.pytorch.operands import CPU

_STANDARD = {"rand": torch.rand, "randn": torch.randn}
_TAKE_A_GENERATOR = {"normal", "uniform", "exponential", "bernoulli"}
_LARGEST_SAMPLE = 4096  # a larger one would show how each backend rounds half precision
_FALSE_ALARM_RATE = 1e-12


def are_implausible(case: Case, drawn: object) -> bool:
    """Whether random draws differ from the CPU's own, by a two-sample Kolmogorov-Smirnov test."""
    if not (isinstance(drawn, Tensor) and drawn.numel()) or drawn.is_complex():
        return False
    expected = _on_cpu(case, drawn)
    if expected is None or not expected.isfinite().all():
        return False
    if expected.shape != drawn.shape:
        return True
    step = math.ceil(drawn.numel() / _LARGEST_SAMPLE)
    samples = (t.flatten()[::step].double() for t in (transfers.download(drawn), expected))
    mine, theirs = (sample.sort().values for sample in samples)
    if mine.isnan().any():
        return True
    points = torch.cat([mine, theirs])
    ranks = [torch.searchsorted(sample, points, right=True) for sample in (mine, theirs)]
    distance = (ranks[0] - ranks[1]).abs().max().item() / len(mine)
    return distance > math.sqrt(math.log(2 / _FALSE_ALARM_RATE) / len(mine))


def may_be_nan(case: Case) -> bool:
    """Whether a fill's own parameters account for NaN: one is not finite in the target's dtype."""
    numbers = [value for value in case.named.values() if isinstance(value, float)]
    return not torch.tensor(numbers, dtype=case.args[0].dtype, device=CPU).isfinite().all()


def _on_cpu(case: Case, like: Tensor) -> Tensor | None:
    generator = torch.Generator(CPU).manual_seed(0)
    if standard := _STANDARD.get(case.name.removesuffix("_like")):
        return standard(like.shape, generator=generator, dtype=like.dtype, device=CPU)
    if case.name.removesuffix("_") not in _TAKE_A_GENERATOR:
        return None
    args, kwargs, _ = case.arguments(lambda operand: operand.memory.clone())
    kwargs = {name: operands.for_cpu(v) for name, v in kwargs.items() if name != "generator"}
    try:
        drawn: Tensor = case.op(*args, **kwargs, generator=generator)
    except RuntimeError:  # the CPU looks at the parameters' values, and the device does not
        return None
    return drawn
