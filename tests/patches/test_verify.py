import re
import threading

import pytest
import torch
from helpers import TORCH, command, counting, mps, recorded, same, script

import mpsshim
from mpsshim import simulator

GAMMA = """
    import torch
    one = torch.ones((), device="mps")
    prior = torch.distributions.Gamma(3 * one, one).expand([2, 3])
    print(round(prior.log_prob(torch.full((2, 3), 2.0, device="mps")).mean().item(), 3))
"""


@pytest.mark.simulator
@pytest.mark.skipif(TORCH >= 12, reason="lgamma was fixed in torch 2.12")
def test_it_names_lgamma_and_its_setting_mends_the_run(tmp_path):
    path = script(tmp_path / "model.py", GAMMA)
    settings = {"MPSSHIM": 1, "MPSSHIM_KERNEL_BUGS": "off", "MPSSHIM_VERIFY": 1}
    broken = command(path, **settings)
    first = broken.stderr.splitlines()[0]
    assert all(part in first for part in ("aten::lgamma", "model.py:4", "strides (0, 0)"))
    assert broken.stdout.strip() != "-1.307"
    mended = command(path, **settings, MPSSHIM_CPU_OPS=re.search(r"CPU_OPS=(\S+)", first)[1])
    assert mended.stdout.strip() == "-1.307" and "disagrees" not in mended.stderr


@pytest.mark.simulator
def test_a_wrong_kernel_in_backward():
    leaf = torch.linspace(1, 2, 6).view(2, 3).to("mps").requires_grad_()
    loss = leaf.t().lgamma().sum()
    mpsshim.enable("verify")
    with simulator.fault("gamma_strides"):
        loss.backward()
    (event,) = recorded()
    assert "aten::digamma disagrees" in event.what and event.user_site.startswith(__file__)
    assert "MPSSHIM_CPU_OPS=digamma" in event.advice


@pytest.mark.simulator
@pytest.mark.parametrize("columns", [3, 30_000])
def test_the_reproduction_stands_alone(columns, tmp_path, monkeypatch):
    monkeypatch.setenv("MPSSHIM_VERIFY_DIR", str(tmp_path))
    mpsshim.enable("verify")
    with simulator.fault("activation_strides"):
        torch.nn.functional.softplus(torch.rand(2, columns, device="mps").t())
    (path,) = tmp_path.glob("*.py")
    assert "import mpsshim" not in path.read_text() and str(path) in recorded()[0].advice
    assert "not close" in command(path, status=1, MPSSHIM_SIMULATE_MACOS=14).stderr
    command(path)


@pytest.mark.parametrize(
    ("compute", "verdict"),
    [
        (lambda: mps(-1.0).log(), "the program's own maths"),
        (lambda: torch.dot(mps(1e30, 1e30), mps(1e30, -1e30)), "lost precision"),
    ],
)
def test_the_first_nan_is_explained(compute, verdict):
    mpsshim.enable("verify")
    (compute() + 1).sqrt()
    mps(-1.0).sqrt()
    (event,) = recorded()
    assert "into NaN" in event.what and re.search(verdict, event.what)


def test_a_late_nan_that_the_program_reads_is_found():
    mpsshim.enable("verify")
    for step in range(20):
        mps(10.0 - step).sqrt().item()
    assert "aten::sqrt" in recorded()[0].what


def train(steps):
    torch.manual_seed(0)
    layers = (torch.nn.Conv2d(1, 2, 2), torch.nn.BatchNorm2d(2), torch.nn.MaxPool2d(2))
    model = torch.nn.Sequential(*layers, torch.nn.Dropout(), torch.nn.Linear(2, 1)).to("mps")
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        model(torch.randn(4, 1, 5, 5, device="mps")).square().mean().backward()
        optimizer.step()
    return model.state_dict(), torch.rand(1), torch.rand(1, device="mps")


def test_results_and_random_streams_are_unchanged():
    expected = train(70)
    mpsshim.enable("verify")
    same(train(70), expected, rtol=0, atol=0)
    assert recorded() == []


@pytest.mark.simulator
def test_a_long_run_is_soon_left_alone():
    mpsshim.enable("verify")
    x = mps(1.0)
    with counting() as used:
        for _ in range(1000):
            x.sin()
    assert 0 < used["transfers"] <= 20


def test_routine_work_runs_without_the_mode_but_a_nan_in_it_is_still_found():
    watched = []

    class Root(torch.nn.Module):
        def forward(self, x):
            watched.append(torch._C._len_torch_dispatch_stack())
            return x.sqrt()

    mpsshim.enable("verify")
    root = Root()
    for step in range(50):
        root(mps(40.0 - step)).item()
    assert watched[:3] == [1] * 3 and watched[20:40] == [0] * 20
    assert "aten::sqrt" in recorded()[0].what


@pytest.mark.skipif(TORCH < 13, reason="older releases run such a function uncompiled")
def test_compiled_code_still_compiles():
    mpsshim.enable("verify")
    torch.compiler.reset()
    assert torch.compile(lambda x: x * 4, backend="eager", fullgraph=True)(mps(1.0)).item() == 4


def test_it_follows_new_threads_and_stops_when_disabled():
    mpsshim.enable("verify")
    thread = threading.Thread(target=lambda: mps(-1.0).sqrt())
    thread.start()
    thread.join()
    mpsshim.disable("verify")
    assert len(recorded()) == 1 and torch._C._len_torch_dispatch_stack() == 0
