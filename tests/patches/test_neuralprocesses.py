import sys

import pytest
import torch
from helpers import needs, only, recorded, run, same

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


@pytest.mark.parametrize("name", ["loglik", "elbo", "predict"])
def test_float32_on_mps_and_float64_on_the_cpu(name):
    model = nps.construct_convgnp(likelihood="lowrank", num_basis_functions=4, **SMALL)
    with pytest.raises(TypeError, match="float64"):
        call(name, model, "mps")
    mpsshim.enable("neuralprocesses")
    expected = call(name, model, "cpu")
    assert expected[0].dtype is torch.float64 and recorded() == []
    same(call(name, model, "mps"), expected, rtol=1e-3)
    assert [event.count for event in recorded()] == [1]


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
    with pytest.raises(TypeError, match="float64"):
        call("loglik", model, "mps", dtype_lik=torch.float64)


@pytest.mark.parametrize("rank", [8, 64])
def test_an_ill_conditioned_covariance_gives_a_finite_loss(rank):
    model = nps.construct_convgnp(likelihood="lowrank", num_basis_functions=rank, **SMALL)
    last = [m for m in model.modules() if getattr(m, "kernel_size", None) == (1,)][-1]
    last.bias.data[1:-1] *= 1e4  # the covariance's factors
    with pytest.raises(torch.linalg.LinAlgError):
        call("loglik", model, "mps", dtype_lik=torch.float32)
    mpsshim.enable("neuralprocesses")
    before = (B.epsilon, B.cholesky_retry_factor)
    loss = call("loglik", model, "mps").sum()
    loss.backward()
    assert loss.isfinite() and (B.epsilon, B.cholesky_retry_factor) == before
    assert any("jitter" in event.what for event in recorded())
    with B.on_device("mps"), pytest.raises(torch.linalg.LinAlgError):  # no retry outside them
        B.cholesky(torch.ones(3, 3, device="mps"))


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
