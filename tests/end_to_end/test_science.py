"""Programs that need float64, judged by the number that a scientist would read."""

import json
import runpy

import pytest
from helpers import ROOT, command, needs, run

import mpsshim

SCIENCE = ROOT / "tests/end_to_end/science"
PLAIN = runpy.run_path(str(SCIENCE / "plain_torch.py"))
# What the CPU gives.
FIGURES = {
    "back_on_cpu_dtype": 2,
    "fit_to_tight_tolerance": True,
    "float64_floor_is_zero": pytest.approx([-690.7755, -708.3964]),
    "gradcheck_sin": True,
    "julian_dates_collapse": 100,
    "noop_cast": [2, 2, 1],
    "scalar_float64": 4,
    "vonmises_hangs": pytest.approx([0.01, 1.81, 1.81, 1.81, 1.81], rel=0.1),
}
# For each: its patch, its library, and what the CPU gives.
WITH_A_LIBRARY = {
    "bayesian_optimum": ("botorch", "botorch", pytest.approx([0.3, 7.4e-5], rel=0.2)),
    "gp_error_bars": ("gpytorch", "gpytorch", pytest.approx(2.5e-5, rel=0.3)),
    "mace_forces": ("mace", "mace", pytest.approx([0.51907, 0.51907], abs=5e-5)),
    "ode_dopri8_stalls": ("torchdiffeq", "torchdiffeq", pytest.approx(2043, rel=0.05)),
    "sinkhorn_underflow": ("pot", "ot", pytest.approx(8.3746, abs=1e-4)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FIGURES)
def test_exact_gives_the_figure_of_the_cpu(name, monkeypatch):
    monkeypatch.setenv("MPSSHIM_FLOAT64", "exact")
    mpsshim.enable()
    assert PLAIN[name]("cpu") == FIGURES[name]
    assert PLAIN[name]("mps") == FIGURES[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scalar_float64", "vonmises_hangs"])
def test_no_setting_is_needed(name):
    mpsshim.enable()
    assert PLAIN[name]("mps") == FIGURES[name]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["float64_floor_is_zero", "gradcheck_sin", "noop_cast"])
def test_with_no_setting_the_remedy_is_named_at_once(name, monkeypatch, capfd):
    monkeypatch.delenv("MPSSHIM_LOG")
    mpsshim.enable()
    assert PLAIN[name]("mps") != FIGURES[name]
    assert "MPSSHIM_FLOAT64=exact" in capfd.readouterr().err


def test_with_no_setting_collapsed_dates_give_a_warning():
    mpsshim.enable()
    with pytest.warns(mpsshim.PrecisionWarning, match="MPSSHIM_FLOAT64=exact"):
        PLAIN["julian_dates_collapse"]("mps")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["back_on_cpu_dtype", "fit_to_tight_tolerance"])
def test_with_no_setting_the_remedy_is_named_by_the_end(name):
    """These only move float64 data, and never name the dtype for `mps`."""
    code = f"import plain_torch; assert plain_torch.{name}('mps')"
    assert "MPSSHIM_FLOAT64=exact" in run(code, cwd=SCIENCE, status=1, MPSSHIM=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=needs(row[1])) for name, row in WITH_A_LIBRARY.items()]
)
def test_a_library_that_needs_float64_gets_it(name):
    patch, _, figure = WITH_A_LIBRARY[name]
    done = command(SCIENCE / "compare.py", name, patch, MPSSHIM=1)
    results = json.loads(done.stdout.splitlines()[-1])
    like_the_cpu = pytest.approx(results["cpu"], rel=1e-9)
    assert results["cpu"] == figure
    assert results["auto"] == [like_the_cpu, [patch]]
    assert results["exact"] == [like_the_cpu, []]
    assert results["off"][0] != figure and "MPSSHIM_FLOAT64=exact" in done.stderr


@pytest.mark.slow
@needs(*(row[1] for row in WITH_A_LIBRARY.values()))
def test_each_library_chooses_if_imported_before_the_shim_unless_the_user_has():
    code = """
        import os, botorch, gpytorch, mace, ot, torch, torchdiffeq
        import mpsshim

        def dtype():
            return torch.zeros(1, dtype=torch.float64, device="mps").dtype

        patches = ("botorch", "gpytorch", "mace", "pot", "torchdiffeq")
        assert {str(mpsshim.status()[patch].state) for patch in patches} == {"applied"}
        assert dtype() is torch.float64
        os.environ["MPSSHIM_FLOAT64"] = "narrow"
        assert dtype() is torch.float32
        del os.environ["MPSSHIM_FLOAT64"]
        for patch in patches:
            mpsshim.disable(*patches)
            assert dtype() is torch.float32
            mpsshim.enable(patch)
            assert dtype() is torch.float64, patch
    """
    run(code)


@pytest.mark.slow
@needs("neuralprocesses")
@pytest.mark.parametrize(("mode", "seed"), [("auto", 4), ("exact", 0)])
def test_a_convgnp_learns(mode, seed, monkeypatch):
    """Over five seeds the CPU gives 1.74 to 2.15, and float32 gives -1.86 to 3,917,959."""
    measure = runpy.run_path(str(SCIENCE / "convgnp.py"))["measure"]
    monkeypatch.setenv("MPSSHIM_FLOAT64", mode)
    mpsshim.enable()
    assert 1.4 < measure("mps", [seed])[0] < 2.6
