"""With noise the device rounds and draws differently from the CPU, and keeps what a real GPU keeps."""

import pytest
import torch
import torch.nn.functional as F
from helpers import TORCH, run
from torch.utils._python_dispatch import TorchDispatchMode

from mpsshim import simulator
from mpsshim_simulator import control

pytestmark = pytest.mark.simulator

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ROUNDED = {
    "matmul": lambda x: x @ x.t(),
    "linear": lambda x: F.linear(x, x),
    "convolution": lambda x: F.conv1d(x[None], x.view(32, 32, 1)),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None] / 4] * 3),
    "sum": lambda x: x.sum(0) * x,
    "norm": lambda x: x.norm(dim=0),
    "layer_norm": lambda x: F.layer_norm(x, (32,)),
    "softmax": lambda x: x.softmax(0),
    "cumsum": lambda x: x.cumsum(0),
    "exp": torch.exp,
    "tanh": torch.tanh,
    "gelu": F.gelu,
}


@pytest.fixture(autouse=True)
def noisy():
    with simulator.noise():
        yield


def values(dtype=torch.float32, seed=0):
    return torch.randn(32, 32, generator=torch.Generator().manual_seed(seed)).to(dtype)


def result_and_gradient(function, dtype):
    x = values(dtype).to("mps").requires_grad_()
    result = function(x)
    weights = values(dtype, seed=1).flatten()[: result.numel()].view(result.shape)
    result.backward(weights.to("mps"))
    return result.detach().cpu(), x.grad.cpu()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ROUNDED)
def test_forward_and_backward_are_rounded_differently_and_reproducibly(name, dtype):
    if name == "attention" and dtype is not torch.float32:
        pytest.skip("torch computes it in float32, so few of so small a result's values change")
    first, again = (result_and_gradient(ROUNDED[name], dtype) for _ in range(2))
    with simulator.noise(0):
        plain = result_and_gradient(ROUNDED[name], dtype)
    for mine, repeated, theirs in zip(first, again, plain, strict=True):
        assert mine.equal(repeated)
        assert 0 < (mine - theirs).abs().max() <= 8 * torch.finfo(dtype).eps * theirs.abs().max()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_result_moves_at_most_one_place_and_either_way(dtype):
    x, bits = values(dtype), torch.int32 if dtype is torch.float32 else torch.int16
    steps = x.to("mps").exp().cpu().view(bits) - x.exp().view(bits)
    assert steps.unique().tolist() == [-1, 0, 1]


def test_each_seed_rounds_in_its_own_way():
    results = set()
    for seed in (0, 1, 2, 3, 2**64):
        with simulator.noise(seed):
            results.add(tuple(values().to("mps").exp().flatten().tolist()))
    assert len(results) == 4  # the last seed wraps round to 1


def test_in_place_and_out_forms_agree_and_write_only_their_target():
    x = values().to("mps")
    written = x.clone()
    written[:, ::2].exp_()
    assert written[:, ::2].equal(x[:, ::2].exp())
    assert written[:, 1::2].equal(x[:, 1::2])
    assert torch.exp(x, out=x.new_empty(0)).equal(x.exp())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.round().sum(0),
        lambda x: x.round() @ x.round(),
        lambda x: x.round().cumsum(0),
        lambda x: x[:1].sum(0),
        lambda x: x @ torch.eye(32).to(x),
        lambda x: (x * x + x) / 3,
        lambda x: x**2,
        lambda x: F.elu(x.abs()),
        lambda x: torch.tensor([0, torch.inf, -torch.inf, torch.nan]).to(x).exp(),
    ],
)
def test_exact_results_stay_exact(function, dtype):
    x = values(dtype)
    actual = function(x.to("mps")).cpu()
    torch.testing.assert_close(actual, function(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ranges_and_symmetries_are_kept(dtype):
    x = (10 * values(dtype)).to("mps")
    for probabilities in (x.sigmoid(), x.softmax(0), x.tanh().abs()):
        assert 0 <= probabilities.min() <= probabilities.max() <= 1
    assert x.log_softmax(0).max() <= 0
    assert x.tanh().equal(-(-x).tanh())


@pytest.mark.parametrize(
    "draw",
    [
        lambda device: torch.randn(64, device=device),
        lambda device: torch.randperm(64, device=device),
        lambda device: F.dropout(torch.ones(64, device=device)),
        pytest.param(
            lambda device: torch.native_dropout(torch.ones(64, device=device), 0.5, True)[0],
            marks=pytest.mark.skipif(TORCH < 9, reason="MPS has no such kernel"),
        ),
        lambda device: torch.rand(
            64, device=device, generator=torch.Generator(device).manual_seed(3)
        ),
    ],
)
def test_the_device_has_its_own_reproducible_stream(draw):
    torch.manual_seed(0)
    on_cpu = draw("cpu")
    torch.manual_seed(0)
    first = draw("mps").cpu()
    assert draw("cpu").equal(on_cpu)  # the CPU's stream has not moved
    torch.manual_seed(0)
    assert draw("mps").cpu().equal(first)
    assert not first.equal(on_cpu)


def test_the_stream_can_be_saved_and_tells_its_seed():
    state = torch.mps.get_rng_state()
    first = torch.rand(8, device="mps")
    assert not torch.rand(8, device="mps").equal(first)
    torch.mps.set_rng_state(state)
    assert torch.rand(8, device="mps").equal(first)
    assert torch.Generator("mps").manual_seed(7).initial_seed() == 7


def test_without_noise_the_stream_is_the_cpus():
    with simulator.noise(0):
        torch.manual_seed(0)
        drawn = torch.rand(8, device="mps").cpu()
        torch.manual_seed(0)
        assert drawn.equal(torch.rand(8))


def test_a_dispatch_mode_sees_nothing_of_it():
    seen = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    x = values().to("mps")
    with Listing():
        x.exp()
    assert seen == [torch.ops.aten.exp.default]


@pytest.mark.parametrize(
    ("value", "seed"), [("", 0), ("0", 0), ("off", 0), ("1", 1), ("Yes", 1), ("'5' ", 5)]
)
def test_the_variable_gives_the_seed(monkeypatch, value, seed):
    monkeypatch.setenv("MPSSHIM_SIMULATE_NOISE", value)
    assert control._noise_setting() == seed


@pytest.mark.slow
def test_the_variable_turns_it_on_as_the_device_starts():
    code = "import torch; torch.manual_seed(0); print(torch.rand(9, device='mps').exp().tolist())"
    with simulator.noise(3):
        torch.manual_seed(0)
        expected = torch.rand(9, device="mps").exp().tolist()
    assert run(code, MPSSHIM_SIMULATE_NOISE=3).stdout.strip() == str(expected)


@pytest.mark.parametrize("value", ["-1", "0.5", "loud"])
def test_a_bad_value_is_ignored_with_a_warning(monkeypatch, value):
    monkeypatch.setenv("MPSSHIM_SIMULATE_NOISE", value)
    with pytest.warns(UserWarning, match=f"NOISE={value} is not understood"):
        assert control._noise_setting() == 0


@pytest.mark.parametrize("seed", [-1, 0.5, "1"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(ValueError, match="whole number"), simulator.noise(seed):
        pass
