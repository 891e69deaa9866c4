import itertools
import math

import pytest
import torch
from helpers import recorded, same
from torch.distributions import VonMises
from torch.utils.data import WeightedRandomSampler

import mpsshim

TINY = [math.exp(-200), math.exp(-201), math.exp(-202)]


def angles(device, concentration):
    torch.manual_seed(0)
    return VonMises(*torch.tensor([1, concentration], device=device)).sample((200,))


def draws(weights):
    torch.manual_seed(0)
    return list(WeightedRandomSampler(weights, 2000))


@pytest.fixture
def few_rounds(monkeypatch):
    """Makes a rejection loop that would never end raise instead."""
    rounds, cos = itertools.count(), torch.cos

    def counted(x):
        if next(rounds) > 300:
            raise TimeoutError
        return cos(x)

    monkeypatch.setattr(torch, "cos", counted)


def test_narrowed_von_mises_never_accepts_a_sample(few_rounds):
    mpsshim.enable("narrow_float64")
    with pytest.raises(TimeoutError):
        angles("mps", 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("others", [(), ("narrow_float64",)])
@pytest.mark.parametrize("concentration", [1e4, 1e-2, 1e-4, 1e-6])
def test_von_mises_gives_the_samples_of_the_cpu(concentration, others, few_rounds):
    mpsshim.enable("torch_float64", *others)
    expected = angles("cpu", concentration)
    assert recorded() == []
    actual = angles("mps", concentration)
    assert type(actual) is torch.Tensor and actual.is_mps and actual.dtype is torch.float32
    same(actual, expected)
    assert [e.what for e in recorded() if e.patch == "torch_float64"] == ["chose exact float64"]


def test_narrow_overrules_it():
    mpsshim.enable("torch_float64", "narrow_float64")
    with mpsshim.float64("narrow"):
        assert angles("mps", 1.0).isfinite().all()
    assert {event.kind for event in recorded()} == {"narrowed"}


@pytest.mark.simulator
def test_a_sampler_of_many_items_keeps_their_shares():
    weights = torch.cat([torch.full((1000,), 1e-3), torch.full((5_000_000,), 2e-7)])
    mpsshim.enable("narrow_float64")
    assert sum(index < 1000 for index in draws(weights.to("mps"))) < 950
    mpsshim.enable("torch_float64")
    assert draws(weights.to("mps")) == draws(weights)


@pytest.mark.filterwarnings("ignore:.*narrowing")
def test_a_sampler_under_a_default_device_keeps_tiny_weights():
    expected = draws(TINY)
    mpsshim.enable("narrow_float64")
    with torch.device("mps"):
        assert not WeightedRandomSampler(TINY, 1).weights.any()
        mpsshim.enable("torch_float64")
        assert draws(TINY) == expected
