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
