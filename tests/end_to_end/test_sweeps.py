"""PyTorch's own OpInfo samples, and reductions of public failure reports."""

import pytest
from helpers import ROOT, command, skip_unless_exhaustive

SWEEPS = ROOT / "tests/end_to_end/sweeps"
pytestmark = pytest.mark.slow


@pytest.mark.simulator  # a Mac's kernels round differently; run sweeps/opinfo.py there by hand
@pytest.mark.parametrize(
    ("dtype", "mode"),
    [
        ("float32", "auto"),
        pytest.param("float64", "narrow", marks=pytest.mark.installation),
        ("float64", "exact"),
    ],
)
def test_every_op_matches_the_cpu(dtype, mode):
    done = command(SWEEPS / "opinfo.py", dtype, MPSSHIM=1, MPSSHIM_FLOAT64=mode)
    last = done.stdout.splitlines()[-1]
    matched, total = map(int, last.split()[0].split("/"))
    assert matched == total > 600


@pytest.mark.simulator
def test_heal_raises_no_false_alarm_on_any_op(request, tmp_path):
    skip_unless_exhaustive(request)
    settings = {"MPSSHIM": 1, "MPSSHIM_HEAL": 1, "MPSSHIM_VERIFY_DIR": tmp_path}
    assert "mpsshim heal" not in command(SWEEPS / "opinfo.py", "float32", **settings).stderr


@pytest.mark.installation
def test_cpu_results_are_the_same_bit_for_bit():
    last = command(SWEEPS / "cpu_unchanged.py").stdout.splitlines()[-1]
    assert last.endswith(" 0 differ") and int(last.split()[0]) > 1200


def test_the_reported_cases():
    assert "28/28" in command(SWEEPS / "repros.py", "mps", "r50", "r51", MPSSHIM=1).stdout
    assert "30/30" in command(SWEEPS / "repros.py", "mps", MPSSHIM=1, MPSSHIM_DEVICE_ALIGN=1).stdout
