"""Graphs that cannot be compiled for MPS."""

import copy

import pytest
import torch
from helpers import enable_alone, fails_without_patch, has_torchscript, mps, recorded, same
from torch import nn
from torch.utils.checkpoint import checkpoint

import mpsshim
from mpsshim.pytorch import scripts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def no_compiled_code():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def uncompiled():
    return [event for event in recorded() if event.patch == "compile"]


@pytest.mark.simulator
def test_the_default_backend_trains_to_the_cpus_weights():
    def loss_of(model, batch):  # torch never again compiles code that an earlier test made it skip
        return model(batch).square().mean()

    def trained(model, device, loss_of=loss_of):
        model = copy.deepcopy(model).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in data.to(device):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
        return list(model.state_dict().values())

    def new_model():
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 2))

    data = torch.randn(3, 8, 3)
    with fails_without_patch(torch._dynamo.exc.BackendCompilerFailed):
        trained(new_model(), "mps", torch.compile(loss_of))
    enable_alone("compile")
    for model in (new_model() for _ in range(3)):
        whole = torch.compile(loss_of, fullgraph=True)
        same(trained(model, "mps", whole), trained(model, "cpu"))
    assert uncompiled() and "[uncompiled]" in mpsshim.report().summary()


def test_a_graph_that_compiles_is_not_recorded():
    enable_alone("compile")
    assert torch.compile(lambda x: x * 2, backend="aot_eager")(mps(1.0)).item() == 2
    assert not uncompiled()


def test_the_users_errors_are_raised():
    def backend(graph, inputs):
        raise ValueError("my backend is broken")

    def checks(x):
        if x.dim() == 1:
            raise KeyError("mine")
        return x

    enable_alone("compile")
    with pytest.raises(Exception, match="my backend is broken"):
        torch.compile(lambda x: x + 1, backend=backend)(mps(1.0))
    with pytest.raises(KeyError, match="mine"):
        torch.compile(checks)(mps(1.0))
    with pytest.raises(RuntimeError, match=r"size|shape|dim"):
        torch.compile(lambda a, b: a @ b)(mps([1.0, 2]), mps([1.0, 2]))


def test_a_cpu_graph_that_cannot_be_compiled_still_raises():
    enable_alone("compile")
    mps(1.0)
    absent = {"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed):
        torch.compile(lambda x: x.sin() * 3.25 + 1, options=absent)(torch.ones(3))
    assert not uncompiled()


@has_torchscript
def test_the_legacy_fuser():
    def modulated(device):
        source = "def f(x, shift):\n  return x * (1 + shift) + shift\n"
        x = torch.arange(3.0).to(device).requires_grad_()
        y = torch.jit.CompilationUnit(source).f(x, x)
        return y, torch.autograd.grad(y.sum(), x)

    expected = modulated("cpu")
    with (
        scripts.legacy_fuser(),
        fails_without_patch(RuntimeError, "Unknown device for graph fuser"),
    ):
        modulated("mps")
    enable_alone("compile")
    same(modulated("mps"), expected)
    with scripts.legacy_fuser():
        same(modulated("cpu"), expected)
        assert not uncompiled()
        same(modulated("mps"), expected)
    assert uncompiled() and not scripts.uses_legacy_fuser()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.usefixtures("exact")
def test_a_checkpoint_draws_the_same_dropout_in_backward(use_reentrant, dtype):
    def squared(x):
        return checkpoint(lambda x: nn.functional.dropout(x) * x, x, use_reentrant=use_reentrant)

    x = torch.ones(200, device="mps", dtype=dtype, requires_grad=True)
    y = torch.compile(squared)(x)
    y.sum().backward()
    assert set(y.tolist()) == {0, 2} and x.grad.tolist() == (2 * y).tolist()


def test_is_cuda_is_true_in_a_compiled_function_too():
    mpsshim.enable("compile", "cuda")
    step = torch.compile(lambda x: x + 1 if x.is_cuda else x - 1, backend="eager")
    assert [step(torch.zeros((), device=device)).item() for device in ("cuda", "cpu")] == [1, -1]


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([2.0]))

    def forward(self):
        return self.weight * self.weight + self.weight


@has_torchscript
def test_the_legacy_fuser_with_only_parameters_on_mps():
    enable_alone("compile")
    with scripts.legacy_fuser():
        assert torch.jit.script(Gate().to("mps"))().item() == 6
