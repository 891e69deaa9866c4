"""A small call for each thing that the simulator assumes of a Mac, to compare with the CPU.

`mpsshim doctor` runs them on the live device, so a Mac can confirm or correct the assumptions.
"""

import contextlib

import torch

from .. import control
from ..faults import FAULTS
from ..versions import EARLIEST, LATEST, Version
from .aborts import ABORT_CASES
from .bugs import BUG_CASES
from .inputs import Case, values
from .refusals import REFUSAL_CASES

__all__ = [
    "CASES",
    "FAULT_CASES",
    "OTHER_CASES",
    "Case",
    "failure",
    "is_assumed_to_fail",
    "may_pass",
]

FAULT_CASES = {**REFUSAL_CASES, **BUG_CASES, **ABORT_CASES}
# Behaviour outside `faults/`. Each case comes with the last release of torch in which it fails.
_ALWAYS_FAILS, _NEVER_FAILS = LATEST, EARLIEST
OTHER_CASES: dict[str, tuple[Case, Version]] = {
    "float64": (lambda d: torch.zeros(1, dtype=torch.float64, device=d), _ALWAYS_FAILS),
    "float64_copy_to_cpu": (
        lambda d: torch.zeros(2, dtype=torch.float64).copy_(values(d, 2)),
        _ALWAYS_FAILS,
    ),
    "float64_copy_from_cpu": (
        lambda d: values(d, 2).copy_(torch.ones(2, dtype=torch.float64)),
        _NEVER_FAILS,
    ),
    "float64_scalar": (
        lambda d: values(d, 2) + torch.tensor(1.0, dtype=torch.float64),
        _NEVER_FAILS,
    ),
    "float64_promotion": (
        lambda d: values(d) + torch.tensor(1.0, dtype=torch.float64),
        _ALWAYS_FAILS,
    ),
    "complex128_move": (
        lambda d: torch.ones(1, dtype=torch.complex128).to(d).new_ones(1, dtype=torch.float32),
        _NEVER_FAILS,
    ),
    "complex128_kernel": (
        lambda d: torch.ones(1, dtype=torch.complex128).to(d).abs(),
        _ALWAYS_FAILS,
    ),
    "float8": (lambda d: torch.ones(1).to(torch.float8_e4m3fn).to(d).float(), (2, 14)),
    "float8_e5m2": (lambda d: torch.ones(1).to(torch.float8_e5m2).to(d).float(), _ALWAYS_FAILS),
    "missing_op": (lambda d: torch.special.ndtri(values(d, 2) / 3), _ALWAYS_FAILS),
    "cpu_generator": (
        lambda d: torch.rand(1, device=d, generator=torch.Generator()) < 2,
        _ALWAYS_FAILS,
    ),
    "cpu_index": (lambda d: values(d, 3)[torch.tensor([2, 0])], _NEVER_FAILS),
    "index_into_cpu": (
        lambda d: torch.zeros(3).index_put_((torch.tensor([2, 0], device=d),), torch.ones(2)),
        _NEVER_FAILS,
    ),
    "mixed_devices": (lambda d: values(d, 2) + torch.ones(2), _ALWAYS_FAILS),
    "mixed_devices_in_solve": (
        lambda d: torch.linalg.solve_triangular(torch.eye(2), values(d, 2, 1), upper=True),
        _ALWAYS_FAILS,
    ),
    "pin_memory": (
        lambda d: torch.tensor(d == "cpu" or torch.ones(2).pin_memory().is_cpu),
        (2, 13),
    ),
}
CASES = {**FAULT_CASES, **{name: case for name, (case, _) in OTHER_CASES.items()}}


def is_assumed_to_fail(name: str, torch_version: Version, macos: Version) -> bool:
    """Whether the case is expected to fail on a Mac with these versions."""
    if name in OTHER_CASES:
        return torch_version <= OTHER_CASES[name][1]
    if name == "solve_broadcast" and torch_version < (2, 7):
        return True  # the op is missing
    needs_complex = name in ("complex_scan", "complex_zero_beta") and macos < (14, 0)
    names = (name, "baddbmm_zero_beta") if name == "complex_zero_beta" else (name,)
    return needs_complex or any(
        row.name in names and row.exists_in(torch_version, macos) for row in FAULTS
    )


def may_pass(name: str) -> bool:
    """Whether a Mac that has the fault may pass its case all the same, by its chip or by luck."""
    return any(row.name == name and row.sometimes for row in FAULTS)


def failure(name: str) -> str | None:
    """How the case goes wrong on `mps`; None if it gives the CPU's values. A Mac may abort."""
    expected = CASES[name]("cpu")
    try:
        with control.surviving_aborts() if control.is_running() else contextlib.nullcontext():
            actual = CASES[name]("mps")
        tolerance = 2e-2 if name.endswith(("half", "dtypes", "bfloat16")) else 1e-3
        torch.testing.assert_close(
            actual, expected, check_device=False, check_dtype=False, rtol=tolerance, atol=tolerance
        )
    except AssertionError:
        return "wrong values"
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
    return None
