"""Every fault of the simulator against the rows of `kernel_limits` and `kernel_bugs`."""

import pytest
from helpers import SIMULATED, TORCH, recorded, run

import mpsshim
from mpsshim import simulator
from mpsshim_simulator import cases
from mpsshim_simulator.faults import BUGS, PROMOTIONS

PATCH_OF = {row.name: "kernel_bugs" for row in BUGS}
PATCH_OF |= {row.name: "narrow_float64" for row in PROMOTIONS}


@pytest.mark.slow
@pytest.mark.simulator
@pytest.mark.parametrize("name", cases.FAULT_CASES)
def test_each_fault_whichever_release_has_it(name, monkeypatch):
    if name == "attention_dropout" and TORCH == 12:
        pytest.skip("torch 2.12 ignores the dropout before it could refuse it")
    if name == "svd" and TORCH < 14:
        pytest.skip("MPS has no kernel for it")
    patch = PATCH_OF.get(name, "kernel_limits")
    monkeypatch.setenv(f"MPSSHIM_{patch.upper()}", "on")
    with simulator.fault(name):
        assert cases.failure(name)
        mpsshim.enable(patch, *["missing_ops"] * (name == "scatter_mean" and TORCH < 6))
        assert cases.failure(name) is None
    assert recorded() or name in ("mm_dtypes", "bmm_dtypes")  # their remedy is to raise


@pytest.mark.slow
@pytest.mark.parametrize("macos", ["13.2", "14.0", "15.0", "26.2", "27.0"] if SIMULATED else [None])
def test_the_defaults_cover_what_each_macos_has(macos):
    code = """
        import mpsshim
        from mpsshim_simulator import cases
        print(*[name for name in cases.FAULT_CASES if cases.failure(name)])
    """
    left = set(run(code, MPSSHIM_SIMULATE_MACOS=macos).stdout.split())
    lacks_complex = macos == "13.2" and TORCH < 9  # no kernel at all takes a complex tensor
    assert {name for name in left if not (lacks_complex and "complex" in name)} == set()
