"""`kernel_limits` acts in every release of torch and macOS in which the simulator refuses."""

import itertools

import pytest
from ranges import MACOS, RELEASES, disagreements

from mpsshim.patches.kernel_limits import ROWS
from mpsshim_simulator.faults import REFUSALS

# The simulator's names, and how the row's text starts. These have the same ranges.
SAME = {
    "adaptive_avg_pool": "uneven adaptive average",
    "opposed_max_pool": "adaptive max pooling",
    "large_convolution": "convolution output",
    "conv_transpose3d conv_transpose3d_half": "3-D transposed",
    "grid_sample": "border or bicubic",
    "complex_cholesky": "complex Cholesky",
    "complex_variance": "complex variance",
    "complex_power": "complex power",
    "int64_dot": "int64 dot",
    "integer_addbmm": "integer addbmm",
    "int64_index_add": "int64 index_add",
    "int64_unary": "int64 input",
    "int64_scan complex_scan": "cumulative sum or product",
    "integer_convolution": "integer convolution",
    "lstm_projection": "LSTM",
}
# A retry does nothing to a call that works, so these rows hold for every release.
ALWAYS = {
    "complex_lu complex_solve complex_inverse complex_triangular complex_qr": "complex linear",
    "integer_linear integer_matmul complex_factor": "integer or complex linear",
    "integer_addr int64_index_reduce integer_scatter old_macos_scatter scatter_mean "
    "nearest_grid_sample_3d uint8_resize complex_shaders": "integer or complex input",
}


@pytest.mark.parametrize("names", SAME)
def test_the_ranges_agree(names):
    assert disagreements(names, ROWS, SAME[names]) == []


def test_every_other_refusal_is_retried_in_every_release():
    assert set(" ".join([*SAME, *ALWAYS]).split()) == {fault.name for fault in REFUSALS}
    for start in ALWAYS.values():
        (row,) = (row for row in ROWS if row.fault.startswith(start))
        assert all(row.is_needed_on(*machine) for machine in itertools.product(RELEASES, MACOS))


def test_the_other_refusals_have_a_row_for_their_ops_in_each_release():
    paired = " ".join(SAME).split()
    for machine in itertools.product(RELEASES, MACOS):
        rows = [row for row in ROWS if row.is_needed_on(*machine)]
        paths = " ".join(f"{row.ops} {row.functions}" for row in rows).split()
        covered = {path.rpartition(".")[2] for path in paths}
        for fault in REFUSALS:
            if fault.ops and fault.name not in paired and fault.exists_in(*machine):
                assert covered.intersection(fault.ops.split()), (fault.name, machine)
