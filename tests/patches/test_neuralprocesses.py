import sys

import numpy as np
import pytest
import torch
from helpers import fails_without_patch, needs, only, recorded, run, same

import mpsshim

nps = pytest.importorskip("neuralprocesses.torch")
B = pytest.importorskip("lab")
SMALL = {"dim_x": 1, "dim_y": 1, "points_per_unit": 8, "unet_channels": (8,)}


def call(name, model, device, **options):
    x = torch.linspace(-1, 1, 24).view(2, 1, 12).to(device)
    data = (x[..., ::2], x[..., ::2].sin(), x, x.sin())[: 3 if name == "predict" else 4]
    with B.on_device(device):
        result = getattr(nps, name)(model.to(device), *data, **options)
    return result[:2] if name == "predict" else result


def ill_conditioned(rank):
    """Beyond float32 for any seed, but not float64: the CPU's answer must itself be stable."""
    model = nps.construct_convgnp(likelihood="lowrank", num_basis_functions=rank, **SMALL)
    *_, bias = model.parameters()
    assert bias.shape == (rank + 2,)  # the mean, the covariance's factors and the noise
    bias.data[1:-1] *= 3e5
    return model


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "narrow", "exact"])
@pytest.mark.parametrize("name", ["loglik", "elbo", "predict"])
def test_the_patch_alone_gives_the_values_of_the_cpu(name, mode, monkeypatch):
    monkeypatch.setenv("MPSSHIM_FLOAT64", mode)
    model = nps.construct_convgnp(likelihood="lowrank", num_basis_functions=4, **SMALL)
    with fails_without_patch(TypeError, match="float64"):
        call(name, model, "mps")
    mpsshim.enable("neuralprocesses")
    expected = call(name, model, "cpu")
    assert expected[0].dtype is torch.float64 and recorded() == []
    actual = call(name, model, "mps")
    same(actual, expected, rtol=1e-3)
    assert actual[0].is_mps
    assert actual[0].dtype is (torch.float32 if mode == "narrow" else torch.float64)
    own = [(event.kind, event.count) for event in recorded() if event.patch == "neuralprocesses"]
    assert own == {"auto": [("cpu", 1)], "narrow": [("narrowed", 1)], "exact": []}[mode]


def test_float64_outside_the_objectives_is_left_alone():
    mpsshim.enable("neuralprocesses")
    call("loglik", nps.construct_convgnp(likelihood="het", **SMALL), "mps")
    with fails_without_patch(TypeError, match="float64"):
        torch.zeros(1, dtype=torch.float64, device="mps")
    mpsshim.enable("narrow_float64")
    assert torch.zeros(1, dtype=torch.float64, device="mps").dtype is torch.float32


def test_every_name_is_rebound_and_restored():
    def bindings():
        modules = [m for n, m in list(sys.modules.items()) if n.startswith("neuralprocesses")]
        return [vars(m)["loglik"] for m in modules if callable(vars(m).get("loglik"))]

    original = nps.loglik
    mpsshim.enable("neuralprocesses")
    assert len(bindings()) >= 4 and not any(f is original for f in bindings())
    mpsshim.disable("neuralprocesses")
    assert all(f is original for f in bindings())


def test_an_explicit_dtype_is_respected():
    mpsshim.enable("neuralprocesses")
    model = nps.construct_convgnp(likelihood="het", **SMALL)
    assert call("loglik", model, "mps", dtype_lik=torch.float16).dtype is torch.float16
    assert call("loglik", model, "mps", dtype_lik=torch.float64).dtype is torch.float64
    with mpsshim.float64("narrow"), pytest.raises(TypeError, match="float64"):
        call("loglik", model, "mps", dtype_lik=torch.float64)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rank", [8, 64])
def test_an_ill_conditioned_covariance_gives_the_loss_and_gradients_of_the_cpu(rank, seed):
    def loss_and_gradient(device):
        loss = call("loglik", model, device).sum()
        return loss, torch.autograd.grad(loss, list(model.parameters()))[-1]

    torch.manual_seed(seed)
    model = ill_conditioned(rank)
    expected = loss_and_gradient("cpu")
    mpsshim.enable("neuralprocesses")
    loss, gradient = loss_and_gradient("mps")
    same(loss, expected[0])
    assert (gradient.cpu() - expected[1]).norm() < 1e-3 * expected[1].norm()
    assert not any("jitter" in event.what for event in recorded())
    with mpsshim.float64("narrow"):
        assert abs(loss_and_gradient("mps")[0].item() - expected[0].item()) > 1


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "dtype"), [("narrow", None), ("auto", torch.float32)])
@pytest.mark.parametrize("rank", [8, 64])
def test_in_float32_an_ill_conditioned_covariance_gives_a_finite_loss(rank, mode, dtype):
    model = ill_conditioned(rank)
    with pytest.raises(torch.linalg.LinAlgError):
        call("loglik", model, "mps", dtype_lik=torch.float32)
    mpsshim.enable("neuralprocesses")
    before = (B.epsilon, B.cholesky_retry_factor)
    with mpsshim.float64(mode):
        loss = call("loglik", model, "mps", dtype_lik=dtype).sum()
    loss.backward()
    assert loss.isfinite() and (B.epsilon, B.cholesky_retry_factor) == before
    assert any("jitter" in event.what for event in recorded())
    with B.on_device("mps"), pytest.raises(torch.linalg.LinAlgError):  # no retry outside them
        B.cholesky(torch.ones(3, 3, device="mps"))


def test_predictions_and_samples_become_arrays():
    mpsshim.enable()
    model = nps.construct_convgnp(likelihood="lowrank", num_basis_functions=4, **SMALL).to("mps")
    x = torch.linspace(-1, 1, 4, device="mps").view(1, 1, 4)
    with B.on_device("mps"):
        results = nps.predict(model, x, x.sin(), x, num_samples=3)
        targets = nps.AggregateInput((x, 0))
        one_by_one = nps.ar_predict(model, [(x, x.sin())], targets, num_samples=3)
    arrays = [B.to_numpy(t) for t in (*results, *(aggregate[0] for aggregate in one_by_one))]
    assert [array.shape for array in arrays] == [(1, 1, 4), (1, 1, 4), *[(3, 1, 1, 4)] * 2] * 2
    assert all(np.isfinite(array).all() for array in arrays)


@pytest.mark.slow
@needs("deepsensor")
def test_deepsensor_chooses_mps_even_if_imported_first():
    code = """
        import deepsensor.torch, lab, torch
        from deepsensor.train import set_gpu_default_device
        import mpsshim
        set_gpu_default_device()
        print(torch.zeros(1).device, lab.ones(torch.float32, 1).device)
    """
    assert "No GPU available" in run(code, status=1, MPSSHIM=0).stderr
    assert run(code, **only("deepsensor") | {"MPSSHIM": None}).stdout.split() == ["mps:0"] * 2
