import json

import pytest
from helpers import command, script


@pytest.fixture
def suite(tmp_path):
    script(tmp_path / "library.py", "def total(x):\n    return x.double().sum()")
    tests = """
        import sys, pytest, torch, library

        @pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS")
        def test_on_mps():
            assert library.total(torch.ones(2, device="mps")).item() == 2

        def test_shim_is_not_loaded():
            assert "mpsshim" not in sys.modules
    """
    script(tmp_path / "test_library.py", tests)

    def run(*flags, status):
        return command(
            "-m", "pytest", "-q", *flags, cwd=tmp_path, status=status, MPSSHIM_SIMULATE=None
        ).stdout

    return run


@pytest.mark.slow
@pytest.mark.simulator
def test_inert_unless_asked(suite):
    output = suite(status=0)
    assert "1 passed, 1 skipped" in output and "mpsshim" not in output


@pytest.mark.slow
def test_without_the_shim_it_lists_the_failing_lines(suite):
    output = suite("--mps-simulate", status=1)
    assert "library.py:2: fails: Cannot convert" in output and "1 failed, 1 passed" in output


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "1"])
def test_with_the_shim_it_lists_the_changed_lines(suite, workers):
    output = suite("--mps-simulate", "--mps-shim", "-k", "on_mps", "-n", workers, status=0)
    assert "library.py:2: float64 became float32" in output


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--mps-shim", "--mps-simulate"])
def test_the_counts_of_workers_add_up(flag, tmp_path):
    tests = """
        import mpsshim.events, pytest

        @pytest.mark.parametrize("number", range(4))
        def test(number):
            mpsshim.events.record("test", "cpu", "work")
    """
    script(tmp_path / "test_work.py", tests)
    done = command("-m", "pytest", "-q", "-n2", flag, cwd=tmp_path, MPSSHIM_REPORT="report.json")
    assert "test_work.py:5: work [test, 4x]" in done.stdout
    assert json.loads((tmp_path / "report.json").read_text())["events"][0]["count"] == 4


LIBRARY = """
    import torch

    def wide(x): return x.double()
    def wider(x): return x.to(torch.float64)
    def rare(x): return x.numpy()
"""
ORDINARY_SUITE = """
    import pytest, torch, library
    DEVICE = {"device": "cuda"} if torch.cuda.is_available() else {}

    @pytest.mark.parametrize("name", ["wide", "wider", "rare"])
    def test_library(name): getattr(library, name)(torch.ones(2, **DEVICE))

    def test_own(): torch.ones(2, dtype=torch.float64, **DEVICE)
    def test_another(): torch.zeros(2, dtype=torch.float64, **DEVICE)
    def test_changes_the_default(): torch.set_default_device("cpu")
    def test_fine(): assert torch.ones(2, **DEVICE).sum() == 2
"""


@pytest.fixture
def ordinary(tmp_path):
    script(tmp_path / "library.py", LIBRARY)
    script(tmp_path / "test_ordinary.py", ORDINARY_SUITE)

    def run(*flags, status):
        done = command(
            "-m", "pytest", "-q", *flags, cwd=tmp_path, status=status, MPSSHIM_SIMULATE=None
        )
        return done.stdout.partition("lines that need it")[2].splitlines()[1:]

    return run


@pytest.mark.slow
@pytest.mark.simulator
def test_a_suite_that_never_uses_mps_gets_a_warning(ordinary):
    count, warning, _ = ordinary("--mps-simulate", status=0)
    assert count == "0 of 7 tests used mps." and warning.startswith("WARNING: no test used mps")


@pytest.mark.slow
@pytest.mark.simulator
@pytest.mark.parametrize("flags", [["--mps-device=default"], ["--mps-device=cuda", "-n2"]])
def test_an_ordinary_suite_is_put_on_the_device_and_the_librarys_lines_lead(ordinary, flags):
    lines = [line.partition(": fails: ")[0] for line in ordinary(*flags, status=1)]
    assert lines[:5] == [
        "library.py:3",
        "  also library.py:4",
        "library.py:5",
        "in test files, test_ordinary.py:7 and 1 more",
        "6 of 7 tests used mps.",
    ]


@pytest.mark.slow
@pytest.mark.simulator
def test_an_error_that_only_mentions_mps_is_no_use_of_it(ordinary, tmp_path):
    script(tmp_path / "test_ordinary.py", "def test(): raise ValueError('use cpu or mps')")
    assert "0 of 1 tests used mps." in ordinary("--mps-simulate", status=1)


@pytest.mark.slow
def test_the_shim_repairs_a_suite_for_cuda(ordinary):
    lines = ordinary("--mps-device=cuda", "--mps-shim", "-k", "not rare", status=0)
    assert lines[0].startswith("library.py:3: float64 became float32")
