"""Refuse a CPU operand with torch's usual error, where the kernel would hand it to Metal and crash."""

from functools import partial
from typing import NoReturn

from mpsshim.ops.workarounds import Call, Workaround
from mpsshim.patches.kernel_bugs.remedies import GITHUB
from mpsshim.pytorch import operands


def _has_cpu_operand(call: Call) -> bool:
    return any(t.is_cpu and t.dim() for t in operands.tensors((call.args, call.kwargs)))


def _refuse(call: Call) -> NoReturn:
    raise RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, mps:0 and "
        f"cpu! (when checking the arguments of {call.name})"
    )


_refused = partial(Workaround, when=_has_cpu_operand, remedy=_refuse)
ROWS = (
    _refused(
        "mixed_devices",
        "a CPU operand crashes the solvers",
        f"{GITHUB}/issues/142048",
        ops="linalg_solve_triangular triangular_solve _linalg_solve_ex linalg_lu_solve "
        "_cholesky_solve_helper",
    ),
    _refused(
        "mixed_devices",
        "a CPU operand crashes kernels written in Metal",
        f"{GITHUB}/issues/142048",
        ops="linalg_cross searchsorted bucketize",
        torch="<2.6",
    ),
)
