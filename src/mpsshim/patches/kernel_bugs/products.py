"""Products of two dtypes, of over 2^32 elements or with an ignored term, and solves that broadcast."""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs import batches, remedies
from mpsshim.patches.kernel_bugs.remedies import GITHUB
from mpsshim.pytorch import quirks

MAX_ELEMENTS = 2**32
_MATMUL = "matmul Tensor.matmul Tensor.__matmul__"
_BMM = f"bmm Tensor.bmm {_MATMUL}"


def _factors(call: Call) -> tuple[Tensor, Tensor]:
    named = call.named
    return named.get("self", named.get("input")), named.get("other", named.get("mat2"))  # type: ignore[return-value]


def _may_hit_product_fault(
    input: Tensor, other: Any = None, *, mat2: Any = None, out: Any = None
) -> bool:
    other = mat2 if other is None else other
    if input.dtype is not other.dtype:
        return True
    return batches.may_exceed(input, other, MAX_ELEMENTS)


def _mixes_floats(call: Call) -> bool:
    a, b = _factors(call)
    are_floats = a.is_floating_point() and b.is_floating_point()
    return are_floats and a.dtype is not b.dtype and not quirks.is_autocasting()


def _refuse(call: Call) -> NoReturn:
    a, b = _factors(call)
    raise RuntimeError(
        f"expected m1 and m2 to have the same dtype, but got: {a.dtype} != {b.dtype}"
    )


def _is_too_large(a: Tensor, b: Tensor) -> bool:
    batch = batches.broadcast_batch(a, b)
    if min(a.dim(), b.dim()) < 2 or max(batch, default=1) < 2:
        return False
    matrices = (a.shape[-2:], b.shape[-2:], (a.size(-2), b.size(-1)))
    return any(batches.exceeds((*batch, *sizes), MAX_ELEMENTS) for sizes in matrices)


def _in_parts(call: Call) -> Any:
    def multiply(a: Tensor, b: Tensor) -> Tensor:
        if not _is_too_large(a, b):
            product: Tensor = call.native(a, b)
            return product
        batch = batches.broadcast_batch(a, b)
        dim = batch.index(max(batch)) - len(batch) - 2
        return torch.cat(list(map(multiply, batches.halves(a, dim), batches.halves(b, dim))), dim)

    return call.deliver(multiply(*_factors(call)))


def _adding_zeros(call: Call) -> Any:
    ignored = call.named["self"]
    zeros = ignored.zero_() if call.name.endswith("_") else torch.zeros_like(ignored)
    return remedies.again(call, self=zeros, beta=1)


def _full_right_side(call: Call) -> Tensor:
    """`B` of `linalg.solve`, expanded over the batches of `A`."""
    a, b = call.named["A"], call.named["B"]
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    shape = (*a.shape[:-2], -1) if is_vector else (*batches.broadcast_batch(a, b), -1, -1)
    full: Tensor = b.expand(shape)
    return full


def _broadcasts_right_side(call: Call) -> bool:
    a, b = call.named["A"], call.named["B"]
    if a.dim() < 3 or not (a.numel() and b.numel() and b.dim()):
        return False
    try:
        full = _full_right_side(call)
    except RuntimeError:  # the kernel will say what is wrong with the shapes
        return False
    return full.shape != b.shape or 0 in b.stride()


_two_dtypes = partial(
    Workaround, precheck=_may_hit_product_fault, when=_mixes_floats, remedy=_refuse
)
_zero_beta = partial(Workaround, ops="baddbmm baddbmm_ addbmm addbmm_", remedy=_adding_zeros)
ROWS = (
    _zero_beta(
        "baddbmm_zero_beta",
        "baddbmm with beta=0 passes on the NaNs of the input that it should ignore",
        f"{GITHUB}/issues/187521",
        when=lambda call: call.named["beta"] == 0,
        torch="<2.14",
    ),
    _zero_beta(
        "complex_zero_beta",
        "complex baddbmm with beta=0 passes on the NaNs of the input that it should ignore",
        f"{GITHUB}/pull/195036",
        when=lambda call: call.named["beta"] == 0 and call.named["self"].is_complex(),
        torch="==2.14.*",
    ),
    _two_dtypes(
        "mm_dtypes",
        "mm aborts for two dtypes, which the CPU refuses",
        f"{GITHUB}/issues/143948",
        functions="mm Tensor.mm",
        torch="<2.7",
    ),
    _two_dtypes(
        "bmm_dtypes",
        "bmm aborts for two dtypes, which the CPU refuses",
        f"{GITHUB}/issues/176771",
        functions=_BMM,
        torch="<2.12",
    ),
    Workaround(
        "huge_bmm",
        "bmm is wrong above 2^32 elements",
        f"{GITHUB}/issues/197636",
        functions=_BMM,
        precheck=_may_hit_product_fault,
        when=lambda call: _is_too_large(*_factors(call)),
        remedy=_in_parts,
    ),
    Workaround(
        "solve_broadcast",
        "solve with a broadcast right side solves only the first batch",
        f"{GITHUB}/issues/189134",
        ops="_linalg_solve_ex",
        when=_broadcasts_right_side,
        remedy=lambda call: remedies.again(call, B=_full_right_side(call).contiguous()),
        torch=">=2.7,<2.14",
    ),
)
