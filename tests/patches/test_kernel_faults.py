"""Every fault of the simulator against the rows of `kernel_limits` and `kernel_bugs`."""

import itertools

import pytest
import ranges
from helpers import SIMULATED, TORCH, recorded, run

import mpsshim
from mpsshim import simulator
from mpsshim.patches import kernel_limits
from mpsshim_simulator import cases
from mpsshim_simulator.faults import BUGS, REFUSALS


@pytest.mark.simulator
@pytest.mark.parametrize("name", cases.FAULT_CASES)
def test_each_fault_whichever_release_has_it(name, monkeypatch):
    patch = "kernel_bugs" if any(row.name == name for row in BUGS) else "kernel_limits"
    monkeypatch.setenv(f"MPSSHIM_{patch.upper()}", "on")
    with simulator.fault(name):
        assert cases.failure(name)
        mpsshim.enable(patch, *["missing_ops"] * (name == "scatter_mean" and TORCH < 6))
        assert cases.failure(name) is None
    assert recorded() or name in ("mm_dtypes", "bmm_dtypes")  # their remedy is to raise


@pytest.mark.parametrize("macos", ["13.2", "14.0", "15.0", "27.0"] if SIMULATED else [None])
def test_the_defaults_cover_what_each_macos_has(macos):
    code = """
        import mpsshim
        from mpsshim_simulator import cases
        print(*[name for name in cases.FAULT_CASES if cases.failure(name)])
    """
    left = set(run(code, MPSSHIM_SIMULATE_MACOS=macos).stdout.split())
    lacks_complex = macos == "13.2" and TORCH < 9  # no kernel at all takes a complex tensor
    assert {name for name in left if not (lacks_complex and "complex" in name)} == set()


# The simulator's names for refusals, and how the texts of the rows of `kernel_limits` start.
LIMITS = {
    "adaptive_avg_pool": "uneven adaptive average",
    "opposed_max_pool": "adaptive max pooling",
    "large_convolution": "convolution output",
    "conv_transpose3d conv_transpose3d_half": "3-D transposed convolution",
    "grid_sample": "border or bicubic",
    "int64_unary": "int64 input",
    "complex_scan int64_scan": "complex, or before macOS 13.3",
    "integer_addbmm": "integer addbmm",
    "int64_dot": "int64 dot",
    "int64_index_add": "int64 index_add",
    "complex_cholesky": "complex Cholesky",
    "complex_power": "complex power",
    "complex_variance": "complex variance",
}


@pytest.mark.parametrize("names", LIMITS)
def test_the_ranges_of_limits_agree(names):
    assert ranges.disagreements(names, kernel_limits.ROWS, LIMITS[names]) == []


def test_the_other_refusals_have_a_row_for_their_ops_in_each_release():
    paired = " ".join(LIMITS).split()
    for machine in itertools.product(ranges.RELEASES, ranges.MACOS):
        rows = [row for row in kernel_limits.ROWS if row.is_needed_on(*machine)]
        paths = " ".join(f"{row.ops} {row.functions}" for row in rows).split()
        covered = {path.rpartition(".")[2] for path in paths}
        for fault in REFUSALS:
            if fault.ops and fault.name not in paired and fault.exists_in(*machine):
                assert covered.intersection(fault.ops.split()), (fault.name, machine)
