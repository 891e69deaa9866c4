"""The three ways in, and what they cost a program that never uses torch."""

import os

import pytest
from helpers import ROOT, command, needs, run, script

MOVE = "print(torch.ones(1, dtype=torch.float64).to('mps').dtype)"
EXAMPLE = ROOT / "sitecustomize_example"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wheel", "editable", "git"])
@pytest.mark.installation
def test_three_ways_in_from_each_kind_of_install(how, install, wheel_python, tmp_path):
    settings = {"python": wheel_python if how == "wheel" else install(how), "cwd": tmp_path}
    assert "float64" in run(f"import torch; {MOVE}", status=1, **settings).stderr
    for code, variables in (
        (f"import mpsshim, torch; {MOVE}", {}),
        (f"import torch; {MOVE}", {"MPSSHIM": 1}),
        (f"import torch; {MOVE}", {"PYTHONPATH": EXAMPLE}),
    ):
        done = run(code, **settings, **variables)
        assert done.stdout == "torch.float32\n" and "float64 became float32" in done.stderr


@pytest.mark.slow
@pytest.mark.installation
def test_an_unrelated_pytest_run_has_nothing_to_warn_of(wheel_python, tmp_path):
    script(tmp_path / "test_other.py", "def test_sum():\n    assert 1 + 1 == 2")
    code = "import torch, pytest; exit(pytest.main(['-W', 'error::pytest.PytestWarning']))"
    done = run(code, python=wheel_python, cwd=tmp_path, MPSSHIM=1)
    assert "1 passed" in done.stdout and "mpsshim:" not in done.stderr


@pytest.mark.slow
def test_after_torch_was_imported():
    code = f"""
        import torch
        from torch import tensor
        import mpsshim
        {MOVE}
        print(tensor([1.0], dtype=torch.float64, device="mps").dtype)
        print(torch.special.ndtri(torch.full((1,), 0.5, device="mps")).item())
    """
    assert run(code).stdout.split() == ["torch.float32", "torch.float32", "0.0"]


@pytest.mark.slow
@needs("nflows")
def test_while_a_library_is_half_imported():
    """nflows imports torch, and so starts the shim, before its own classes exist."""
    code = """
        from nflows.distributions.normal import StandardNormal
        print(StandardNormal([1]).to("mps")._log_z.dtype)
    """
    done = run(code, MPSSHIM=1, MPSSHIM_MODULE_TO=0, MPSSHIM_NARROW_FLOAT64=0)
    assert done.stdout == "torch.float32\n"


def test_start_up_imports_next_to_nothing():
    listing = "import sys; print(*sys.modules)"
    plain = set(run(listing, MPSSHIM_SIMULATE=None).stdout.split())
    assert set(run(listing, MPSSHIM=1).stdout.split()) - plain <= {
        "_mpsshim_boot",
        "_mpsshim_env",
        "__future__",
    }
    assert "_mpsshim_boot" not in plain
    done = run(f"import mpsshim; {listing}")
    assert not {"torch", "rich", "numpy"} & set(done.stdout.split()) and done.stderr == ""


@pytest.mark.slow
@pytest.mark.simulator
def test_the_simulator_alone_leaves_the_shim_off():
    code = "import sys, torch; print(torch.backends.mps.is_available(), 'mpsshim' in sys.modules)"
    assert run(code).stdout.split() == ["True", "False"]


@pytest.mark.slow
@pytest.mark.simulator
def test_without_mps_nothing_is_applied():
    code = """
        import mpsshim, torch
        print(type(torch.zeros).__name__, *{str(s.state) for s in mpsshim.status().values()})
    """
    done = run(code, MPSSHIM_SIMULATE=None)
    assert set(done.stdout.split()) == {"builtin_function_or_method", "not_needed", "disabled"}


@pytest.mark.slow
def test_zero_keeps_everything_off():
    code = f"""
        import mpsshim, torch
        mpsshim.enable("narrow_float64")
        print(*{{(str(s.state), s.reason) for s in mpsshim.status().values()}})
        {MOVE}
    """
    done = run(code, status=1, MPSSHIM=0, PYTHONPATH=EXAMPLE)
    assert done.stdout == "('disabled', 'MPSSHIM=0')\n" and "mpsshim:" not in done.stderr


@pytest.mark.slow
def test_spawned_children_and_loader_workers(tmp_path):
    code = """
        import multiprocessing, torch

        def narrowed(_=None):
            return str(torch.ones(1, dtype=torch.float64).to("mps").dtype)

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(narrowed))
            loader = torch.utils.data.DataLoader
            print(*loader([0], num_workers=1, collate_fn=narrowed, multiprocessing_context="spawn"))
    """
    done = command(script(tmp_path / "workers.py", code), MPSSHIM=1)
    assert done.stdout.split() == ["torch.float32"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.installation
def test_sitecustomize_chains_to_the_one_it_shadows(installed, install, tmp_path):
    script(tmp_path / "sitecustomize.py", "print('shadowed'); value = 7")
    python = {} if installed else {"python": install("absent")}
    path = os.pathsep.join(map(str, (EXAMPLE, tmp_path)))
    done = run("import sitecustomize; print(sitecustomize.value)", PYTHONPATH=path, **python)
    assert (done.stdout.split(), done.stderr) == (["shadowed", "7"], "")
