"""Decide whether the device's result disagrees with the CPU's, or is only rounded differently."""

from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes.request import double_of
from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import OpOverload, schema_of

# Relative tolerances, by the bytes in a real number.
_TOLERANCES = {2: 3e-2, 4: 1e-3}
# More than one answer is right: signs of vectors, order of eigenvalues, pivots.
_NOT_UNIQUE = ("svd", "eig", "linalg_qr", "geqrf", "linalg_lu", "ldl", "lstsq", "index_put")


def results_of(
    op: OpOverload, args: operands.Args, kwargs: operands.Kwargs, result: Any
) -> list[Tensor]:
    """What a call produced. A forward op's later outputs are indices, which ties make arbitrary,
    or what it saves for backward, which is each backend's own business."""
    produced = operands.targets(op, args, kwargs) or list(operands.tensors(result))
    several = len(schema_of(op).returns) > 1 and "backward" not in schema_of(op).name
    return produced[:1] if several else produced


def is_comparable(op: OpOverload) -> bool:
    return not any(word in schema_of(op).name for word in _NOT_UNIQUE)


def difference(
    op: OpOverload, actual: Tensor, expected: Tensor, exact: Tensor | None
) -> str | None:
    """`exact` is the float64 result. Where the CPU is far from it too, more error is allowed."""
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)} against {list(expected.shape)}"
    if not (expected.is_floating_point() or expected.is_complex()):
        wrong = actual != expected
    else:
        tolerance = _TOLERANCES.get(expected.real.element_size(), 1e-3)
        wide = double_of(expected.dtype)
        a, b = actual.to(wide), expected.to(wide)
        size = b.abs().nan_to_num(0, 0, 0)
        if size.numel() and torch.Tag.pointwise not in op.tags:  # sums cancel: use the largest
            size = size.max()
        allowed = tolerance * (size + 1e-2)
        if exact is not None and exact.shape == b.shape and b.numel():
            own_error = (b - exact).abs().nan_to_num(0, 0, 0)
            allowed = allowed + 10 * (own_error if size.dim() else own_error.max())
        wrong = ~(((a - b).abs() <= allowed) | (a == b) | (a.isnan() & b.isnan()))
        if exact is not None and exact.shape == b.shape:
            wrong &= ~((a - exact).abs() <= allowed)
    if not wrong.any():
        return None
    first = f"{actual[wrong][0].item():.6g} against {expected[wrong][0].item():.6g}"
    return f"{int(wrong.sum())} of {wrong.numel()} values differ, the first {first}"


def is_finite(values: Any) -> bool:
    if isinstance(values, (list, tuple)):
        return all(map(is_finite, values))
    if isinstance(values, Tensor):
        return bool(values.cpu().isfinite().all())
    return not isinstance(values, float) or abs(values) < float("inf")
