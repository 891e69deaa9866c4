"""TorchScript under exact float64, and the calls that its wrapper must leave alone."""

import copy
import io

import pytest
import torch
from exactness import F64, assert_as_on_cpu, data, network
from helpers import command, has_torchscript, recorded
from helpers import script as write_script
from torch import Tensor, nn

import mpsshim

F32 = torch.float32
CALLS = 4  # the executor optimises after a few
pytestmark = [has_torchscript, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def patched(fresh_start):
    mpsshim.enable("narrow_float64")


def with_factories(x: Tensor) -> Tensor:
    return x.sin() * torch.full((3,), 0.1, dtype=x.dtype, device=x.device)


def widening(x: Tensor) -> Tensor:
    ones = torch.ones(3, dtype=torch.float64, device=x.device)
    return (x.double() * 0.1 + ones).sin() + x.softmax(0, dtype=torch.float64)


def summing(x: Tensor) -> Tensor:
    return x.sum(dtype=torch.float64) * 0.1


def there_and_back(x: Tensor) -> Tensor:
    shifted = x.double() + 1e9
    back = shifted - 1e9
    return back.float()


def with_gradient(function, x):
    result = function(x.requires_grad_())
    return result, torch.autograd.grad(result.sum(), x)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize(
    ("function", "dtype"),
    [(with_factories, F64), (widening, F32), (summing, F32), (there_and_back, F32)],
)
def test_functions(function, dtype, how):
    expected = with_gradient(function, data("cpu", 3, dtype=dtype))
    with mpsshim.float64("exact"):
        x = data("mps", 3, dtype=dtype)
        script = torch.jit.script(function) if how == "script" else torch.jit.trace(function, x)
        for _ in range(CALLS):
            assert_as_on_cpu(with_gradient(script, x.clone().detach()), expected)


MODULES = {
    "scripted": lambda x: torch.jit.script(network("mps")),
    "traced": lambda x: torch.jit.trace(network("mps"), x),
    "moved": lambda x: torch.jit.script(network("cpu")).to("mps"),
    "widened": lambda x: torch.jit.script(network("mps", F32)).double(),
    "loaded": lambda x: reloaded(torch.jit.script(network("cpu")), "mps"),
    "saved and loaded": lambda x: reloaded(torch.jit.script(network("mps")), "mps"),
}


def reloaded(module, device):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()), map_location=device)


def trained(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(CALLS):
        optimizer.zero_grad()
        result = model(x)
        result[0].square().sum().backward()
        optimizer.step()
    return result, dict(model.state_dict())


@pytest.mark.parametrize("make", MODULES)
def test_modules_train_after_the_region(make):
    with mpsshim.float64("exact"):
        x = data("mps", 5, 3)
        model = MODULES[make](x)
    assert_as_on_cpu(trained(model, x), trained(network("cpu"), data("cpu", 5, 3)))


def test_copied_and_frozen_modules():
    with mpsshim.float64("exact"):
        copied = copy.deepcopy(torch.jit.script(network("mps").eval()))
        assert_as_on_cpu(list(copied.parameters()), list(network("cpu").parameters()))
        for module in (copied, torch.jit.freeze(copied)):
            assert_as_on_cpu(module(data("mps", 5, 3)), network("cpu")(data("cpu", 5, 3)))


class Stateful(nn.Module):
    """A float32 network with float64 state, which it writes in place and by assignment."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, affine=False)).to(device)
        self.register_buffer("total", torch.zeros(3, dtype=F64, device=device))
        self.register_buffer("last", torch.zeros(3, device=device))

    def forward(self, x):
        y = self.layers(x)
        self.total += y[0].detach()
        self.last = y[1].detach()
        return y.double() * 0.1


def test_a_module_with_state_in_both_places():
    x = data("cpu", 5, 3, dtype=F32)
    with mpsshim.float64("exact"):
        actual = trained(torch.jit.script(Stateful("mps")), x.to("mps"))
    assert_as_on_cpu(actual, trained(Stateful("cpu"), x), tolerance=1e-5)


class Forking(nn.Module):
    """The graph of its `forward` does not show which state it reads."""

    def __init__(self, device):
        super().__init__()
        self.layers = network(device, F32)

    def forward(self, x):
        return torch.jit.wait(torch.jit.fork(self.layers, x)).double()


class Recurrent(nn.Module):
    """An LSTM holds its weights twice: as parameters, and in a list."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.LSTM(3, 2).to(device)

    def forward(self, x):
        return self.layers(x.unsqueeze(1))[0].double()


@pytest.mark.parametrize("kind", [Forking, Recurrent])
def test_state_that_is_read_indirectly(kind):
    x = data("cpu", 5, 3, dtype=F32)
    with mpsshim.float64("exact"):
        actual = trained(torch.jit.script(kind("mps")), x.to("mps"))
    assert_as_on_cpu(actual, trained(kind("cpu"), x), tolerance=1e-5)


def test_arguments_are_written_in_place():
    @torch.jit.script
    def add_to_each(narrow: Tensor, wide: Tensor) -> tuple[Tensor, Tensor]:
        narrow[1:].add_(wide[1:])
        return narrow, wide.mul_(0.1)

    with mpsshim.float64("exact"):
        given = data("mps", 3, dtype=F32), data("mps", 3)
        results = add_to_each(*given)
    assert results[0] is given[0] and results[1] is given[1]
    assert_as_on_cpu(results, add_to_each(data("cpu", 3, dtype=F32), data("cpu", 3)))


def test_dtypes_and_devices_that_are_given_or_named():
    @torch.jit.script
    def tenth(dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.full((2,), 0.1, dtype=dtype, device=device)

    @torch.jit.script
    def named(precise: bool) -> Tensor:
        dtype = torch.float64 if precise else torch.float32
        return torch.full((2,), 0.1, dtype=dtype, device="mps")

    with mpsshim.float64("exact"):
        for dtype in (F64, F32):
            expected = torch.full((2,), 0.1, dtype=dtype)
            assert_as_on_cpu(tenth(dtype, torch.device("mps")), expected)
            assert_as_on_cpu(named(dtype is F64), expected)


def test_a_result_that_the_script_moves_to_the_cpu():
    @torch.jit.script
    def both(x: Tensor) -> tuple[Tensor, Tensor]:
        return x * 2, x.cpu() + 1

    with mpsshim.float64("exact"):
        assert [t.device.type for t in both(data("mps", 3))] == ["mps", "cpu"]


def test_float64_data_into_a_float32_model():
    with mpsshim.float64("exact"):
        actual = torch.jit.script(network("mps", F32))(data("mps", 5, 3))
    assert_as_on_cpu(actual, network("cpu", F32)(data("cpu", 5, 3, dtype=F32)))
    assert any(event.kind == "narrowed" for event in recorded())


def test_an_error_leaves_the_module_as_it_was():
    with mpsshim.float64("exact"):
        model = torch.jit.script(Stateful("mps"))
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(data("mps", 5, 4, dtype=F32))
    assert all(t.is_mps for t in model.state_dict().values())


def test_a_trace_with_scalar_constants_is_narrowed():
    traced = torch.jit.trace(there_and_back, data("cpu", 3, dtype=F32))
    result = traced(data("mps", 3, dtype=F32))
    assert result.is_mps and result.tolist() == [0, 0, 0]  # float32 has lost them beside 1e9


def float32_only(x: Tensor, count: int) -> Tensor:
    """7 is also float64's number in a graph."""
    return (x.to(torch.float32) * 0.5 + torch.ones_like(x)).repeat(7 + count)


def fixed_by_hand(x: Tensor, count: int) -> Tensor:
    return x.cpu().double() * count


@pytest.mark.slow
@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize("function", [float32_only, fixed_by_hand])
def test_scripts_without_float64_on_mps_are_left_alone(function, how):
    x = data("mps", 3, dtype=F32)
    with mpsshim.float64("exact"):
        if how == "script":
            actual = torch.jit.script(function)(x, 7)
        else:
            actual = torch.jit.trace(lambda t: function(t, 7), x)(x)
    expected = function(x, 7)
    assert actual.device == expected.device and torch.equal(actual, expected)
    assert not recorded()


@pytest.mark.parametrize("mode", ["narrow", "exact"])
def test_cpu_programs_are_left_alone(mode):
    class Scaling(nn.Module):
        def forward(self, x):
            return x.to(F64) / 255

    x = torch.ones(2, 3)
    with mpsshim.float64(mode):
        result = torch.jit.trace(Scaling(), x, check_trace=False)(x)
        names = list(torch.ao.nn.quantized.Conv2d(1, 1, 1).state_dict())  # methods without a graph
    assert result.is_cpu and torch.equal(result, x.double() / 255)
    assert names == ["weight", "bias", "scale", "zero_point"]
    assert not recorded()


FORK = """
    import os, signal, threading
    import mpsshim, torch

    has_begun, may_end = threading.Event(), threading.Event()

    @torch.jit.ignore
    def wait() -> None:
        has_begun.set()
        may_end.wait()

    class Layer(torch.nn.Linear):
        def forward(self, x, waits: bool):
            if waits:
                wait()
            return x * self.weight

    on_cpu, on_mps = torch.jit.script(Layer(1, 1)), torch.jit.script(Layer(1, 1).to("mps"))
    weight = on_mps.weight
    with mpsshim.float64("exact"):
        x = torch.ones(1, dtype=torch.float64, device="mps")
    threading.Thread(target=on_mps, args=(x, True)).start()
    has_begun.wait()
    if (child := os.fork()) == 0:
        signal.alarm(30)
        is_right = on_cpu(torch.ones(1), False).equal(on_cpu.weight) and on_mps.weight is weight
        os._exit(not is_right)
    may_end.set()
    print(os.waitpid(child, 0)[1])
"""


@pytest.mark.slow
def test_a_child_forked_during_a_call_can_run_scripts_and_sees_the_modules_own_state(tmp_path):
    assert command(write_script(tmp_path / "fork.py", FORK)).stdout == "0\n"
