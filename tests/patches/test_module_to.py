import copy

import pytest
import torch
from helpers import f64, fails_without_patch, needs, recorded, same
from torch import nn

import mpsshim


def build(base=nn.Module):
    model = base()
    model.first, model.second = nn.Linear(2, 2).double(), nn.Linear(2, 2).double()
    model.second.weight = model.first.weight
    model.first.register_buffer("hidden", f64(1.5), persistent=False)
    model.register_buffer("phase", torch.tensor([1 + 2j], dtype=torch.complex128))
    model.register_buffer("steps", torch.tensor(3))
    model.second(model.first(f64(1, 2))).sum().backward()
    return model


def state(model):
    grads = [p.grad for p in model.parameters()]
    return [t.detach().clone() for t in (*model.parameters(), *grads, *model.buffers())]


SPELLINGS = {
    "string": lambda m: m.to("mps"),
    "device": lambda m: m.to(torch.device("mps", 0), non_blocking=False),
    "keyword": lambda m: m.to(device="mps"),
    "memory format": lambda m: m.to("mps", memory_format=torch.channels_last),
    "double afterwards": lambda m: m.to("mps").double(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_all_state_moves_and_parameters_keep_their_identity(spelling):
    with fails_without_patch(TypeError, match="float64"):
        SPELLINGS[spelling](build())
    mpsshim.enable("module_to")
    model = build()
    before, parameters = state(model), list(model.parameters())
    assert SPELLINGS[spelling](model) is model
    same(state(model), before)
    assert all(t.is_mps for t in state(model))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert model.first.weight is model.second.weight
    assert (model.phase.dtype, model.steps.dtype) == (torch.complex64, torch.int64)
    assert {"first.hidden", "phase"} <= {name for event in recorded() for name in event.names}


@pytest.mark.parametrize(
    "convert",
    [
        lambda m: m.to("mps", torch.float64),
        lambda m: m.to("mps").to(torch.float64),
        lambda m: m.to("mps").half().float().double(),
        lambda m: m.to("mps").type(torch.float64),
        lambda m: m.to("mps").type(dst_type=torch.float64),
    ],
)
def test_asking_for_float64(convert):
    with fails_without_patch(TypeError, match="float64"):
        convert(nn.Linear(2, 1))
    mpsshim.enable("module_to")
    layer = nn.Linear(2, 1)
    expected = layer(torch.ones(2))
    same(convert(layer)(torch.ones(2, device="mps")), expected, atol=1e-3)
    assert recorded()[0].origin == "requested"


@pytest.mark.parametrize(
    "back", [lambda m: m.to("cpu", torch.float64), lambda m: m.type(torch.DoubleTensor)]
)
def test_back_to_float64_on_the_cpu(back):
    mpsshim.enable("module_to")
    layer = nn.Linear(2, 1)
    expected = layer.weight.double()
    torch.testing.assert_close(back(layer.to("mps")).weight, expected)


def test_to_empty_and_lazy_modules():
    with fails_without_patch():
        nn.Linear(2, 3, dtype=torch.float64, device="meta").to_empty(device="mps")
    mpsshim.enable("module_to")
    layer = nn.Linear(2, 3, dtype=torch.float64, device="meta").to_empty(device="mps")
    assert (layer.weight.dtype, layer.weight.device.type) == (torch.float32, "mps")
    lazy = nn.LazyLinear(3, dtype=torch.float64).to("mps")
    assert lazy(torch.ones(2, device="mps")).shape == (3,)


def test_an_optimizer_made_before_the_move_still_trains():
    mpsshim.enable("module_to")
    layers = [nn.Linear(2, 1).double()]
    layers.append(copy.deepcopy(layers[0]))
    for layer, device in zip(layers, ("cpu", "mps"), strict=True):
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        layer.to(device)(layer.weight.new_ones(2)).square().backward()
        optimizer.step()
    same(layers[1].weight, layers[0].weight)
    assert layers[0].weight.dtype is torch.float64


@pytest.mark.slow
@needs("lightning")
def test_lightning():
    import lightning

    with fails_without_patch(TypeError, match="float64"):
        build(lightning.LightningModule).to("mps")
    mpsshim.enable("module_to")
    model = build(lightning.LightningModule).to("mps")
    assert model.device.type == "mps" and model.first.hidden.tolist() == [1.5]


@pytest.mark.simulator
def test_a_sparse_buffer_stays_on_the_cpu():
    model = nn.Linear(1, 1)
    model.register_buffer("heads", torch.eye(2).to_sparse_csr())
    with fails_without_patch(NotImplementedError):
        copy.deepcopy(model).to("mps")
    mpsshim.enable("module_to")
    model.to("mps")
    assert model.weight.is_mps and model.heads.to_dense().equal(torch.eye(2))
    assert recorded()[0].names == ["heads"]


def test_a_refusal_leaves_the_module_as_it_was(monkeypatch):
    mpsshim.enable("module_to")
    model = build()
    model.register_buffer("huge", f64(1e300))
    with pytest.raises(TypeError, match="only accepts floating point"):
        model.to("mps", torch.int64)
    monkeypatch.setenv("MPSSHIM_STRICT", "precision")
    with pytest.raises(mpsshim.StrictError, match="huge"):
        model.to("mps")
    assert all(p.is_cpu and p.dtype is torch.float64 for p in model.parameters())
