"""`kernel_bugs` acts in exactly the releases of torch and macOS in which the simulator has a bug."""

import pytest
from ranges import disagreements

from mpsshim.patches.kernel_bugs import ROWS
from mpsshim_simulator.faults import BUGS

# The simulator's names, and how the row's text starts.
PAIRS = {
    "gamma_strides": "gamma functions",
    "sort_strides": "sort ignores",
    "activation_strides": "activations",
    "silu_strides": "silu",
    "random_fill_strides": "random fills",
    "bitwise_strides": "bitwise ops",
    "argmax_strides": "argmax",
    "convolution_weight_strides": "convolution is wrong",
    "convolution_gradient_strides": "convolution's backward",
    "batch_norm_strides batch_norm_3d_strides": "batch norm is wrong",
    "batch_norm_dtypes": "batch norm aborts",
    "layer_norm_dtypes": "layer norm",
    "nll_loss_dtypes": "nll_loss",
    "linear_one_output": "linear with one output",
    "linear_vector_weight": "linear aborts in backward",
    "linear_no_features": "linear aborts for zero",
    "linear_huge_strides": "linear aborts where",
    "linear_strides": "linear is wrong",
    "attention_strides": "attention without gradients is wrong for non-contiguous",
    "attention_value_size": "attention without gradients is wrong if values",
    "attention_long_half": "attention without gradients is wrong in half",
    "attention_dropout attention_ignores_dropout": "attention without gradients ignores",
    "huge_attention": "attention aborts",
    "mm_dtypes": "mm aborts",
    "bmm_dtypes": "bmm aborts",
    "huge_bmm": "bmm is wrong",
    "solve_broadcast": "solve",
    "scan_axis sort_axis topk_axis": "scans and sorts",
    "median_axis": "median",
    "any_all_rank": "any and all",
    "video_padding": "padding above rank 4",
    "adaptive_max_pool": "adaptive max pooling",
    "triangle_nan": "tril",
    "negative_replicate_padding replicate_padding_past_the_end": "negative replicate",
    "non_blocking": "a non-blocking copy",
    "download_to_offset": "a converting copy",
    "download_strides": "a copy between strided views",
}


@pytest.mark.parametrize("names", PAIRS)
def test_the_ranges_agree(names):
    assert disagreements(names, ROWS, PAIRS[names]) == []


def test_every_bug_and_every_row_is_paired_and_links_its_evidence():
    assert set(" ".join(PAIRS).split()) == {fault.name for fault in BUGS}
    for row in ROWS:
        # The simulator crashes on mixed devices in its device check, which is no row of a table.
        assert row.fault.startswith((*PAIRS.values(), "a CPU operand crashes"))
        assert row.link.startswith("https://github.com/pytorch/pytorch/")


def test_torch_2_4_has_the_stride_bugs_of_macos_14_everywhere():
    (fills,) = (row for row in ROWS if row.fault.startswith("random fills"))
    assert fills.is_needed_on((2, 4), (26, 0)) and not fills.is_needed_on((2, 5), (26, 0))
