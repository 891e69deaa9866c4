"""Which imports give a device, and which turn the shim on."""

import pytest
from helpers import command, run, script

pytestmark = [pytest.mark.simulator, pytest.mark.installation]

STATE = """
import sys, torch

def state():
    if not torch.backends.mps.is_available():
        return "no device"
    try:
        torch.ones(1, dtype=torch.float64).to("mps")
    except TypeError:
        return "inactive shim" if "mpsshim" in sys.modules else "bare device"
    return "patched device"
"""
UNSET = {"MPSSHIM_SIMULATE": None}
SET = {"MPSSHIM_SIMULATE": 1}


def outcome(imports, **variables):
    done = run(f"{imports}\n{STATE}\nprint(state())", MPSSHIM_LOG="quiet", **variables)
    assert done.stderr == ""
    return done.stdout.strip()


@pytest.mark.slow
@pytest.mark.parametrize("variables", [UNSET, SET], ids=["unset", "set"])
@pytest.mark.parametrize(
    "imports",
    [
        "import mpsshim_simulator",
        "import torch; torch.backends.mps.is_available(); import mpsshim_simulator",
    ],
    ids=["before torch", "after torch"],
)
def test_the_simulator_gives_a_device_and_then_the_shim_patches_it(imports, variables):
    code = f"{imports}\n{STATE}\nprint(state())\nimport mpsshim"
    assert outcome(code, **variables) == "bare device\npatched device"


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports, variables",
    [
        ("import mpsshim, mpsshim_simulator", SET),
        ("import mpsshim, mpsshim_simulator", UNSET),
        ("import mpsshim, torch, mpsshim_simulator", UNSET),
        ("import mpsshim_simulator", UNSET | {"MPSSHIM": 1}),
    ],
)
def test_a_shim_that_came_first_patches_the_device(imports, variables):
    assert outcome(imports, **variables) == "patched device"


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "import mpsshim_simulator.faults; assert mpsshim_simulator.faults.FAULTS",
        "simulator.start((14, 4)); assert not torch.backends.mps.is_macos_or_newer(14, 5)",
    ],
    ids=["import", "start"],
)
def test_the_name_inside_mpsshim_turns_the_shim_on_and_starts_no_device(start):
    code = f"from mpsshim import simulator\n{STATE}\nprint(state())\n{start}"
    assert outcome(code, **UNSET) == "no device\npatched device"


def test_zero_keeps_the_device_off():
    assert outcome("import mpsshim_simulator", MPSSHIM_SIMULATE=0) == "no device"


@pytest.mark.slow
@pytest.mark.parametrize(
    "conftest, expected",
    [
        ("import mpsshim_simulator, torch", "bare device"),
        ("import mpsshim, mpsshim_simulator", "patched device"),
        ("from mpsshim import simulator", "patched device"),
    ],
)
def test_under_pytest(conftest, expected, tmp_path):
    script(tmp_path / "conftest.py", conftest)
    test = f"""{STATE}
def test_state():
    import mpsshim_simulator
    assert mpsshim_simulator.is_running() and state() == {expected!r}
    import mpsshim
    assert state() == "patched device"
"""
    script(tmp_path / "test_state.py", test)
    only_our_plugin = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_PLUGINS": "_mpsshim_pytest"}
    done = command("-m", "pytest", "--mps-simulate", cwd=tmp_path, **UNSET, **only_our_plugin)
    assert "1 passed" in done.stdout
