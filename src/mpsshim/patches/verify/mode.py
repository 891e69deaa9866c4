"""The dispatch mode that repeats sampled calls on the CPU."""

import warnings
from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes.request import double_of
from mpsshim.patches.verify import comparison, findings
from mpsshim.patches.verify.sampling import Sampler, can_check
from mpsshim.pytorch import kernels, operands
from mpsshim.pytorch.gradients import gradients
from mpsshim.pytorch.internals import LightDispatchMode, OpOverload
from mpsshim.pytorch.operands import CPU, Args, Kwargs

aten = torch.ops.aten
_ITEM = kernels.resolve("aten::_local_scalar_dense")


class Verifier(LightDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, sampler: Sampler) -> None:
        super().__init__()
        self.active = True
        self.sampler = sampler
        self._disagreed: set[str] = set()
        self._nan_found = False
        self._nan_alerts = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise `torch.compile` gives up while this mode is on

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.active and can_check(op) and not types and self.sampler.wants(op, args):
            found = list(operands.tensors((args, kwargs)))
            if any(t.is_mps for t in found) and all(map(operands.has_values, found)):
                return self._checked(op, args, kwargs or {})
        result = op(*args, **kwargs) if kwargs else op(*args)
        if op is _ITEM and result != result and not self._nan_found:
            self._look_again()
        return result

    def _look_again(self) -> None:
        """The program has read a NaN that no checked call made. A few times, check all afresh."""
        self._nan_alerts += 1
        if self._nan_alerts <= 3:
            self.sampler.start_again()

    def _checked(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        strides = [t.stride() for t in operands.tensors((args, kwargs))]
        inputs = operands.map_tensors(lambda t: t.detach().to(CPU, copy=True), (args, kwargs))
        result = op(*args, **kwargs)
        with warnings.catch_warnings():  # the op has given its warnings once
            warnings.simplefilter("ignore")
            expected = _on_cpu(op, *inputs)
            if expected is not None:
                actual = [t.detach().cpu() for t in comparison.results_of(op, args, kwargs, result)]
                self._judge(findings.Case(op, inputs[0], inputs[1], strides), actual, expected)
        return result

    def _judge(self, case: findings.Case, actual: list[Tensor], expected: list[Tensor]) -> None:
        op, name = case.op, operands.name_of(case.op)
        if not all(map(operands.has_values, actual)) or len(actual) != len(expected):
            return
        if not self._nan_found and comparison.has_nan(actual) and _has_finite_inputs(case):
            self._nan_found = True
            exact = _on_cpu(op, case.args, case.kwargs, wide=True)
            in_float64 = None if exact is None else comparison.has_nan(exact)
            findings.report_nan(case, comparison.has_nan(expected), in_float64)
        if name in self._disagreed or not comparison.is_comparable(op):
            return
        for index, (mine, theirs) in enumerate(zip(actual, expected, strict=True)):
            if comparison.difference(op, mine, theirs, None):
                exact = _on_cpu(op, case.args, case.kwargs, wide=True)
                if how := comparison.difference(op, mine, theirs, exact[index] if exact else None):
                    self._disagreed.add(name)
                    findings.report_disagreement(case, how)
                    return


def _has_finite_inputs(case: findings.Case) -> bool:
    unread = {id(t) for t in operands.outputs(case.op, case.args, case.kwargs)}
    return comparison.is_finite(
        [v for v in (*case.args, *case.kwargs.values()) if id(v) not in unread]
    )


def _on_cpu(op: OpOverload, args: Args, kwargs: Kwargs, wide: bool = False) -> list[Tensor] | None:
    """The op's results from copies of these CPU inputs; None if the CPU cannot run it."""

    def widened(dtype: torch.dtype) -> torch.dtype:
        return double_of(dtype) if wide else dtype

    def prepare(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return widened(value)
        if isinstance(value, torch.device):
            return CPU
        return operands.map_tensors(lambda t: t.to(widened(t.dtype), copy=True), value)

    try:
        args, kwargs = tuple(map(prepare, args)), {k: prepare(v) for k, v in kwargs.items()}
        result = _MPS_ONLY.get(op, op)(*args, **kwargs)
    except Exception:
        return None
    return comparison.results_of(op, args, kwargs, result)


def _linear_backward(x: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]) -> list[Tensor]:
    found = [*gradients(aten.linear, [x, weight], grad), grad.reshape(-1, grad.size(-1)).sum(0)]
    return [g for g, keep in zip(found, wanted, strict=True) if keep]


def _max_pool_backward(grad: Tensor, x: Tensor, *geometry: Any) -> list[Tensor]:
    return gradients(lambda t: aten.max_pool2d(t, *geometry), [x], grad)


_MPS_ONLY: dict[Any, Any] = {
    aten.linear_backward.default: _linear_backward,
    aten.max_pool2d_backward.default: _max_pool_backward,
}
