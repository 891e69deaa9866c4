"""Nobody is narrowed unawares, and nothing that `exact` does is hidden."""

import pytest
import torch
from helpers import f64, mps, recorded, run

import mpsshim

REMEDY = "MPSSHIM_FLOAT64=exact"


@pytest.mark.slow
def test_a_killed_run_has_been_told_once_and_without_a_warning():
    code = """
        import os, torch
        torch.ones(1, dtype=torch.float64).to("mps")
        torch.ones(1, device="mps").double()
        torch.ones(1, device="mps").double()
        os._exit(0)
    """
    (line,) = run(code, "-W", "error", MPSSHIM=1).stderr.splitlines()
    assert "<string>:4" in line and REMEDY in line


def test_quiet_silences_it(capfd):
    mpsshim.enable()
    mps(1.0).double()
    assert capfd.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("convert", "origin"),
    [
        (lambda: f64(1).to("mps"), "data"),
        (lambda: f64(1).to("mps", torch.float64), "requested"),
        (lambda: torch.as_tensor(f64(1), dtype=torch.float64, device="mps"), "requested"),
        (lambda: torch.as_tensor(f64(1).numpy(), device="mps"), "data"),
        (lambda: torch.ones_like(f64(1), device="mps"), "data"),
        (lambda: torch.nn.Linear(1, 1, bias=False).double().to("mps"), "data"),
        (lambda: torch.nn.Linear(1, 1, bias=False).to("mps", torch.float64), "requested"),
    ],
)
def test_one_rule_says_whether_float64_was_asked_for(convert, origin):
    mpsshim.enable()
    convert()
    assert [event.origin for event in recorded()] == [origin]
    assert REMEDY in mpsshim.report().summary()


@pytest.mark.slow
@pytest.mark.parametrize(
    "failure",
    [
        "x.cpu() @ torch.ones(2).double()",
        "torch.linalg.cholesky(x.outer(x) + 1e-10 * torch.eye(2, device='mps'))",
        "torch.autograd.gradcheck(torch.sin, x.requires_grad_())",
    ],
)
def test_an_error_that_narrowing_can_cause_gets_a_hint(failure):
    code = f"import torch; x = torch.ones(2).double().to('mps'); {failure}"
    assert f"can cause this; set {REMEDY}" in run(code, status=1, MPSSHIM=1).stderr


def test_a_mistyped_mode_gets_the_nearest():
    assert "did you mean exact" in run("import mpsshim", MPSSHIM_FLOAT64="exct").stderr


@pytest.mark.usefixtures("exact")
def test_the_report_counts_work_and_crossings_by_line():
    x, layer = f64(1, 2).to("mps"), torch.nn.Linear(2, 2).to("mps", torch.float64)
    mpsshim.events.clear()
    for _ in range(3):
        y = layer(x)
        y.float()
    counts = {(e.kind, int(e.site.rpartition(":")[2])): e.count for e in recorded()}
    line = min(line for _, line in counts)
    assert counts[("cpu", line)] == counts[("moved", line + 1)] == 3
    assert all(event.site.startswith(__file__) for event in recorded())
    assert "between devices or processes (3 times" in mpsshim.report().summary()


@pytest.mark.slow
@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize(("dtype", "is_idle"), [(torch.float64, True), (torch.float32, False)])
def test_it_says_when_the_gpu_gave_nothing(dtype, is_idle):
    layer, x = torch.nn.Linear(64, 64).to("mps", dtype), torch.ones(256, 64).to("mps", dtype)
    for _ in range(100):
        layer(x).tanh().sum(1).double().square().mean().backward()
    assert ("the GPU gave nothing" in mpsshim.report().summary()) == is_idle
