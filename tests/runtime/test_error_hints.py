import re

import pytest
from helpers import needs, run

import mpsshim
from mpsshim.base import mps_errors
from mpsshim.runtime import error_hints
from mpsshim_simulator.faults import REFUSALS

MIXED = "torch.ones(2) + torch.ones(2, device='mps')"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "settings", "variable"),
    [
        (MIXED, {}, "DEVICE_ALIGN"),
        (
            "torch.ones((), device='mps') + torch.ones(()).double()",
            {"MPSSHIM_NARROW_FLOAT64": 0},
            "DEVICE_ALIGN",
        ),
        ("torch.ones(2).cuda()", {}, "CUDA"),
        ("torch.ones(2, device='mps').double()", {"MPSSHIM_NARROW_FLOAT64": 0}, "NARROW_FLOAT64"),
        ("torch.ones(2, device='mps').mode()", {"MPSSHIM_MISSING_OPS": 0}, "MISSING_OPS"),
    ],
)
def test_one_line_follows_the_unchanged_traceback(code, settings, variable):
    plain = run(f"import torch; {code}", status=1).stderr.splitlines()
    *traceback, hint = run(
        f"import torch; {code}", status=1, MPSSHIM=1, **settings
    ).stderr.splitlines()
    assert f"MPSSHIM_{variable}=1" in hint and traceback[-1] == plain[-1]


@pytest.mark.slow
@needs("joblib")
@pytest.mark.installation
def test_a_worker_that_lacks_the_shim_is_given_it_by_the_hint():
    code = """
        import mpsshim, joblib, torch
        work = lambda: torch.ones(3, dtype=torch.float64).to("mps").sum().item()
        print(joblib.Parallel(2)([joblib.delayed(work)()]))
    """
    assert "set MPSSHIM=1" in run(code, status=1).stderr.splitlines()[-1]
    assert run(code, MPSSHIM=1).stdout == "[3.0]\n"


@pytest.mark.slow
def test_other_errors_and_caught_ones_get_no_hint():
    code = (
        f"import mpsshim, torch\ntry: {MIXED}\nexcept RuntimeError: pass\nraise ValueError('mine')"
    )
    assert run(code, status=1).stderr.endswith("ValueError: mine\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "order", ["{hook}; import mpsshim, torch", "import mpsshim, torch; {hook}"]
)
def test_the_programs_own_hook_still_runs(order):
    hook = "sys.excepthook = lambda *error: print('theirs', file=sys.stderr)"
    lines = run(f"import sys; {order.format(hook=hook)}; {MIXED}", status=1).stderr.splitlines()
    assert len(lines) == 2 and lines[0] == "theirs" and "MPSSHIM_DEVICE_ALIGN=1" in lines[1]


# As a Mac words them, by the patch that handles them.
MESSAGES = {
    "DEVICE_ALIGN": [
        "Expected mat.is_mps() to be true, but got false.",
        "Input tensor needs to be mps layout",
    ],
    "KERNEL_LIMITS": [
        "[srcBuf length] > 0 INTERNAL ASSERT FAILED. Placeholder tensor is empty!",
        "log_softmax for complex is not supported for MPS",
        "MPSGraph does not support tensor dims larger than INT_MAX",
        "grid_sampler_3d: Unsupported Bicubic interpolation",
        *(row.message for row in REFUSALS if row.message and "overflow" not in row.message),
    ],
}


@pytest.mark.parametrize("variable", MESSAGES)
def test_each_message_of_a_mac_gets_a_hint(variable, monkeypatch):
    monkeypatch.setenv(f"MPSSHIM_{variable}", "0")
    mpsshim.enable()
    hints = {text: error_hints.hint(RuntimeError(text)) or "" for text in MESSAGES[variable]}
    assert not [text for text, hint in hints.items() if f"MPSSHIM_{variable}=1" not in hint]


def test_the_messages_of_kernel_bugs_are_recognised():
    assert re.search(mps_errors.KERNEL_BUG, "view size is not compatible with input tensor's size")
    assert re.search(mps_errors.KERNEL_BUG, "attention for MPS does not support dropout.")
