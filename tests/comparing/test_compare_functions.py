"""`mpsshim.compare`, on a device that rounds differently and has its own random numbers."""

import itertools
import json
import os
import random
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TORCH, needs, recorded
from programs import mlp, planted, training
from torch import nn
from torch.utils.checkpoint import checkpoint

import mpsshim
from mpsshim import simulator

pytestmark = [pytest.mark.simulator, pytest.mark.slow]


@pytest.fixture(autouse=True)
def noisy_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mpsshim.enable()
    with simulator.noise():
        yield


def verdict_of(function, expected, **options):
    found = mpsshim.compare(function, **options)
    assert found.verdict == expected, str(found)
    return found


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, 2, dropout=0.3, bidirectional=True)
        self.attention = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.3)

    def forward(self, x):
        return self.attention(self.lstm(x.view(8, 4, 8))[0]).flatten(0, 1)[:, :1]


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Mixed(nn.Sequential):
    def forward(self, x):
        with torch.autocast(x.device.type):
            return super().forward(x).float()


RIGHT = {
    "plain": training(),
    "dropout": training(lambda: mlp(nn.Dropout(0.3), nn.BatchNorm1d(16), nn.RReLU())),
    "lstm and attention": training(Recurrent),
    "checkpointing": training(lambda: Checkpointed(*mlp(nn.Dropout(0.3)))),
    "autocast": training(lambda: Mixed(*mlp())),
    "narrowed": training(dtype=torch.float64),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_training_agrees(name):
    if name == "autocast" and TORCH < 5:
        pytest.skip("this torch has no autocast on mps")
    found = verdict_of(RIGHT[name], "agree").to_dict()
    assert found["steps"] == 6 and found["digits"] >= (1 if name == "autocast" else 4)
    assert torch.__version__ in found["methods"] and "simulated" in found["methods"]
    assert "cannot be known" in found["text"] and "random numbers" in found["text"]


def test_an_optimizer_with_a_closure_agrees():
    def analysis():
        x = torch.randn(5, device="mps", requires_grad=True)
        optimizer = torch.optim.LBFGS([x], lr=0.1, max_iter=2)

        def closure():
            optimizer.zero_grad()
            (loss := (x - 1).cosh().sum()).backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)

    assert verdict_of(analysis, "agree").to_dict()["steps"] == 3


def test_every_source_of_random_numbers_is_the_same_in_each_run():
    def analysis():
        if torch.ones(1, device="mps").is_mps:
            torch.rand(77, device="mps")  # a draw that only the GPU makes
        ones = torch.ones(4, device="mps")
        generator = torch.Generator(ones.device).manual_seed(3)
        torch.manual_seed(5)
        first = torch.randn(4, device="mps")
        torch.manual_seed(5)
        assert first.equal(torch.randn(4, device="mps"))
        assert not first.equal(torch.randn(4, device="mps"))
        return [
            *(np.random.rand(), np.random.default_rng().normal(), random.Random().random()),
            *(random.random(), first, torch.rand(4, device="mps", generator=generator)),
            *(torch.randperm(9, device="mps"), ones.multinomial(2), torch.poisson(ones * 9)),
            torch.distributions.Gamma(ones, ones).sample(),
            torch.distributions.Dirichlet(ones).sample(),
            torch.normal(ones, ones) + torch.randint(9, (4,), device="mps") + ones.bernoulli(),
        ]

    verdict_of(analysis, "agree")


@pytest.mark.parametrize(
    ("op", "kind", "name"),
    [
        ("tanh", "output", "Sequential.1"),
        ("tanh_backward", "gradient", "Sequential.0.bias"),
        ("addcdiv_", "update", "Sequential.0.weight"),
    ],
)
def test_a_small_fault_is_found_and_its_remedy_is_tried(op, kind, name):
    with planted(op):
        found = verdict_of(training(steps=3), "differ").to_dict()
    difference, remedy = found["difference"], found["remedy"]
    assert (difference["step"], difference["kind"], difference["name"]) == (1, kind, name)
    assert "programs.py" in difference["site"] and 3e-4 < difference["distance"] < 3e-3
    assert remedy["ops"] == [f"aten::{op}"] and list(remedy["variables"]) == ["MPSSHIM_CPU_OPS"]
    assert Path(remedy["reproductions"][0]).exists()


def test_a_fault_in_inference_is_found_by_what_leaves_the_gpu():
    def analysis():
        for _ in range(40):
            print(torch.rand(50, device="mps").tanh().sum().item())

    verdict_of(analysis, "agree")
    with planted("tanh"):
        assert "left the GPU" in str(verdict_of(analysis, "differ"))


def skips_what_is_large(y):
    for value in y:
        if value < 1:
            print(value.item())


def converges_and_then_predicts(y):
    x = torch.zeros(1, device="mps", requires_grad=True)
    optimizer = torch.optim.SGD([x], 0.4)
    for _ in range(25):
        optimizer.zero_grad()
        (x - torch.arange(7, device="mps").sqrt()).square().mean().backward()
        optimizer.step()
    print(y * x)


def shares_a_line_with_noise(y):
    x = torch.rand(9, device="mps")
    for t in ((x - x.mean()).mean(), y):
        t.cpu()


@pytest.mark.parametrize(
    "use",
    [
        skips_what_is_large,
        converges_and_then_predicts,
        shares_a_line_with_noise,
        lambda y: torch.save(obj={"y": y}, f="y.pt"),
        lambda y: torch.empty(4).copy_(y).numpy(),
    ],
)
def test_a_harmless_value_hides_no_wrong_one(use, monkeypatch):
    def analysis():
        print(x := torch.full((4,), 2.0, device="mps"))
        use(x.tanh())

    monkeypatch.setattr("mpsshim.comparing.inquiry._Inquiry._cure", lambda *_: {})  # it takes long
    verdict_of(analysis, "agree")
    with planted("tanh", 1.0):
        verdict_of(analysis, "differ")


def test_narrowing_that_matters_is_cured_by_exact():
    def analysis():
        times = (1e6 + torch.rand(20, dtype=torch.float64)).to("mps")
        return {"spread": times.std().item()}

    found = verdict_of(analysis, "differ")
    assert found.to_dict()["remedy"]["variables"] == {"MPSSHIM_FLOAT64": "exact"}
    with mpsshim.float64("exact"):
        verdict_of(analysis, "agree")


def test_no_remedy_is_named_that_did_not_help():
    def analysis():
        x = torch.ones(3, device="mps")
        return x * (2 if x.is_mps else 3)

    found = verdict_of(analysis, "differ").to_dict()
    assert found["remedy"] is None and found["tried"] == ["MPSSHIM_HEAL=1"]


@needs("pandas")
def test_each_kind_of_result_is_compared():
    import pandas as pd

    def shown(wrap):
        def analysis():
            x = torch.ones(3, device="mps")
            return x, wrap(2.0 if x.is_mps else 2.01)

        return verdict_of(analysis, "differ").to_dict()["difference"]["name"]

    assert shown(lambda v: pd.DataFrame({"name": ["a"], "v": [v]})) == "result[1]['v']"
    assert shown(lambda v: {"a": [np.array([v])]}) == "result[1]['a'][0]"
    assert shown(lambda v: f"class {v}") == "result[1]"
    assert shown(lambda v: [1e6, types.SimpleNamespace(v=v)]) == "result[1][1].v"


COUNTER = itertools.count(1)


@pytest.mark.parametrize(
    ("analysis", "reason"),
    [
        (lambda: torch.ones(2).sum(), "never used"),
        (lambda: [torch.ones(2, device="mps") * 2, None][1], "never used"),
        (lambda: torch.full((2,), torch.nan, device="mps"), "Nothing was compared"),
        (lambda: torch.ones(2, device="mps") * next(COUNTER), "Two CPU runs disagree"),
        (lambda: torch.ones(2, device="mps") + {}["<b>key"], "KeyError: '<b>key'"),
        (lambda: [torch.ones(1, device="mps").item(), object()][1], "of the function's result"),
        (lambda: mlp()(torch.ones(8, device="mps").cpu()), "never used"),
        (training(lambda: mlp(nn.Threshold(9, torch.nan))), "NaNs from its first step"),
        (lambda: torch.ones(2, device="mps").numpy(), "on the GPU stopped"),
    ],
)
def test_there_is_no_verdict_without_evidence(analysis, reason):
    found = verdict_of(analysis, "unknown")
    assert reason in str(found) and "<b>" not in found._repr_html_()


def test_training_on_the_cpu_beside_a_gpu_tensor_is_no_agreement():
    def analysis():
        torch.ones(1, device="mps").item()
        x = torch.ones(1, requires_grad=True)
        x.sum().backward()
        torch.optim.SGD([x], 0.1).step()

    verdict_of(analysis, "unknown")


def test_it_stops_after_its_steps_and_says_so():
    found = verdict_of(training(steps=10**9), "agree", steps=3).to_dict()
    assert found["steps"] == 3 and "after these steps" in found["text"]


def test_chaos_ends_the_comparison_and_is_no_difference():
    def analysis():
        x = torch.rand(64, device="mps", requires_grad=True)
        optimizer = torch.optim.SGD([x], 1.0)
        for _ in range(30):
            optimizer.zero_grad()
            (3 * x).cos().sum().backward()
            optimizer.step()

    found = verdict_of(analysis, "agree")
    assert 3 < found.to_dict()["steps"] < 20 and "rounding alone hides everything" in str(found)


def test_a_model_from_an_earlier_cell_is_compared_and_left_as_it_was():
    model, x = mlp(nn.BatchNorm1d(16)).to("mps"), torch.randn(32, 8, device="mps")
    optimizer = torch.optim.Adam(model.parameters())
    before = {name: t.clone() for name, t in model.state_dict().items()}

    def analysis():
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

    def meddling():
        nonlocal x
        x = x + 1
        model.requires_grad_(False)
        optimizer.add_param_group({"params": [torch.ones(1)]})
        return model(x)

    verdict_of(meddling, "agree")
    assert x.is_mps and len(optimizer.param_groups) == 1 and model[0].weight.requires_grad
    verdict_of(analysis, "agree")
    with planted("tanh"):
        verdict_of(analysis, "differ")
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert not optimizer.state and all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt])
def test_the_process_and_its_files_are_left_as_they_were(ending, capsys):
    Path("best.pt").write_text("mine")
    torch.ones(1, dtype=torch.float64).to("mps")

    def analysis():
        assert Path("best.pt").read_text() == "mine"
        os.mkdir("results")
        torch.set_default_dtype(torch.float64)
        torch.save(x := torch.rand(3, device="mps"), "best.pt")
        print("noise")
        if ending:
            raise ending
        return x

    def state():
        generators = torch.get_rng_state(), torch.mps.get_rng_state(), np.random.get_state()[1]
        return (
            *([g.tolist() for g in generators], random.getstate(), torch.get_default_dtype()),
            *(dict(mpsshim.status()), recorded(), dict(os.environ), os.getcwd(), os.listdir()),
            vars(nn.Module)["__call__"],
        )

    before = state()
    if ending:
        with pytest.raises(ending):
            mpsshim.compare(analysis)
    else:
        verdict_of(analysis, "agree")
    assert state() == before and Path("best.pt").read_text() == "mine"
    assert capsys.readouterr().out == ""


def test_it_shows_as_a_table_and_a_plot_and_is_plain_data():
    found = verdict_of(training(), "agree")
    page, data = found.to_html(), json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert "<table>" in page and 'src="data:image/png' in page and "http" not in page[:2000]
    assert data["format"] == 1 and len(data["distances"]) >= 6
    assert isinstance(found, mpsshim.Comparison)


def test_where_there_is_a_real_gpu_it_is_timed(monkeypatch):
    monkeypatch.setattr("mpsshim.comparing.inquiry.IS_TIMED", True)
    for options in ({"steps": 2}, {}):
        found = verdict_of(training(steps=12), "agree", **options)
        assert min(found.seconds) > 0
        found.machine |= {"simulated": False}
        assert "than the CPU" in str(found)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"function": [1.0]}, TypeError, "not its result"),
        ({"function": lambda device: None}, TypeError, "no arguments"),
        ({"function": lambda: None, "steps": 0}, ValueError, "above 0"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        mpsshim.compare(**arguments)
