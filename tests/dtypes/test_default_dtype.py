"""Under `auto`, a float64 default dtype means exact float64."""

import pytest
import torch
from helpers import assert_as_on_cpu, needs, recorded, run
from torch.utils.checkpoint import checkpoint

import mpsshim


@pytest.fixture(autouse=True)
def patched(fresh_start):
    mpsshim.enable()


def test_the_mode_follows_the_default_at_every_change():
    for dtype in (torch.float64, torch.float32) * 2:
        torch.set_default_dtype(dtype)
        assert torch.ones(1, device="mps").dtype is dtype
        assert torch.ones(1, dtype=torch.float64).to("mps").dtype is dtype


def test_training_has_the_cpus_digits_and_the_summary_says_why():
    def program(device):
        model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh()).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            model(torch.arange(2, device=device) / 3).sum().backward()
            optimizer.step()
        return list(model.parameters())

    torch.set_default_dtype(torch.float64)
    assert_as_on_cpu(program)
    assert not [event for event in recorded() if event.kind == "narrowed"]
    assert "for the sake of the default dtype" in mpsshim.report().summary()


def test_narrow_still_narrows(monkeypatch):
    torch.set_default_dtype(torch.float64)
    with mpsshim.float64("narrow"):
        assert torch.ones(1, device="mps").dtype is torch.float32
    monkeypatch.setenv("MPSSHIM_FLOAT64", "narrow")
    assert torch.ones(1, device="mps").dtype is torch.float32


def test_backward_repeats_a_checkpoint_in_the_mode_of_its_forward():
    def program(device):
        x = torch.tensor([0.5, 2.0], device=device, requires_grad=True)
        torch.set_default_dtype(torch.float64)
        y = checkpoint(lambda x: x.double().exp().sum(), x, use_reentrant=False)
        torch.set_default_dtype(torch.float32)
        y.backward()
        return y, x.grad

    assert_as_on_cpu(program)


@pytest.mark.slow
def test_a_cpu_program_with_that_default_pays_nothing_for_exact():
    code = """
        import torch
        torch.set_default_dtype(torch.float64)
        import mpsshim
        from mpsshim.patching import facts
        torch.ones(1, requires_grad=True).sum().backward()
        assert not facts.EXACT_WAS_SELECTED.holds
        assert torch.ones(1, device="mps").dtype is torch.float64
    """
    run(code)


@pytest.mark.slow
@needs("e3nn")
def test_e3nn_stays_equivariant():
    code = """
        import torch
        torch.set_default_dtype(torch.float64)
        from e3nn import o3
        x, rotation = torch.randn(9, 3).to("mps"), o3.rand_matrix()
        irreps = o3.Irreps.spherical_harmonics(2)
        before, after = (o3.spherical_harmonics(irreps, v, True) for v in (x, x @ rotation.T.to("mps")))
        print((before @ irreps.D_from_matrix(rotation).T.to("mps") - after).abs().max().item())
    """
    settings = {"MPSSHIM": 1, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": 1}
    assert float(run(code, **settings).stdout) < 1e-12


@pytest.mark.parametrize("uses_gpu", [False, True])
def test_that_the_gpu_gives_nothing_is_said_during_the_run(uses_gpu, monkeypatch, capsys):
    monkeypatch.setenv("MPSSHIM_LOG", "summary")
    torch.set_default_dtype(torch.float64)
    x = torch.ones(100_000, device="mps")
    on_gpu = torch.ones(100_000, dtype=torch.float32, device="mps") if uses_gpu else x
    for _ in range(130):
        x = (x * on_gpu).sin()
    assert capsys.readouterr().err.count("[gpu-gave-nothing]") == (not uses_gpu)


def test_what_is_converted_to_an_exact_tensor_is_exact_after_the_default_has_gone():
    torch.set_default_dtype(torch.float64)
    x = torch.tensor([0.1], device="mps")
    torch.set_default_dtype(torch.float32)
    assert x.cpu().to(x).item() == 0.1
    assert torch.nn.Linear(1, 1).to(x).weight.dtype is torch.float64


@pytest.mark.slow
def test_a_child_keeps_float64_while_its_parent_has_that_default():
    code = """
        import subprocess, sys, torch
        child = "import torch; print(torch.ones(1, device='mps').double().dtype)"
        for dtype in (torch.float64, torch.float32):
            torch.set_default_dtype(dtype)
            subprocess.run([sys.executable, "-c", child])
    """
    assert run(code, MPSSHIM=1).stdout.split() == ["torch.float64", "torch.float32"]
