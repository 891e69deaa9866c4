import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import f64, fails_without_patch, fuses_optimizers, mps, recorded, same
from torch import nn

import mpsshim
from mpsshim.patches.device_align import calls
from mpsshim.patches.device_align.repair import choose

CPU, MPS, META = map(torch.device, ("cpu", "mps:0", "meta"))


@pytest.mark.parametrize(
    ("devices", "parameter", "written", "winner"),
    [
        ((CPU, MPS), None, None, MPS),
        ((CPU, META), 1, None, META),
        ((MPS, CPU), None, 1, CPU),
        ((MPS, META), 0, None, META),
        ((META, MPS), None, None, META),
        ((META, MPS), 1, 1, MPS),
    ],
)
def test_the_rule(devices, parameter, written, winner):
    """`meta` stands for a second accelerator."""
    found = [torch.empty(1, device=device) for device in devices]
    if parameter is not None:
        found[parameter] = torch.nn.Parameter(found[parameter])
    assert choose(found, set() if written is None else {id(found[written])}) == winner


def ramp(*shape):
    return torch.linspace(0.1, 1, torch.Size(shape).numel()).view(shape)


def module(cls, *args):
    torch.manual_seed(0)
    return cls(*args)


INDEX = torch.tensor([1, 0])
# Each is given a function that moves one operand, and leaves the others on the CPU.
CASES = {
    "operator": lambda move: ramp(2) + move(ramp(2)),
    "reflected operator": lambda move: move(ramp(2)) ** ramp(2) > ramp(2) / move(ramp(2)),
    "float64 constant": lambda move: move(ramp(2)) * f64(1, 2),
    "float64 scalar": lambda move: move(ramp(1)[0]) + f64(1)[0],
    "float64 scalar and integers": lambda move: torch.mul(move(INDEX), f64(0.5)[0]),
    "matmul": lambda move: move(ramp(2, 2)) @ ramp(2, 2),
    "einsum": lambda move: torch.einsum("ij,j", ramp(2, 2), move(ramp(2))),
    "linear": lambda move: F.linear(ramp(2), weight=move(ramp(3, 2))),
    "convolution": lambda move: module(nn.Conv2d, 1, 2, 2)(move(ramp(1, 1, 3, 3))),
    "convolution input": lambda move: F.conv2d(ramp(1, 1, 3, 3), move(ramp(1, 1, 2, 2))),
    "embedding": lambda move: module(nn.Embedding, 2, 3)(move(INDEX)),
    "layer norm": lambda move: nn.LayerNorm(2)(move(ramp(2, 2))),
    "gru": lambda move: module(nn.GRU, 2, 2)(move(ramp(3, 2)))[0],
    "attention": lambda move: module(nn.MultiheadAttention, 2, 1)(*[move(ramp(3, 2))] * 3)[0],
    "cat": lambda move: torch.cat([ramp(2), move(ramp(2))]),
    "stack": lambda move: torch.stack((move(ramp(1)[0]), ramp(1)[0])),
    "where": lambda move: torch.where(INDEX > 0, move(ramp(2)), ramp(2)),
    "masked_fill": lambda move: move(ramp(2)).masked_fill(INDEX > 0, 5),
    "cross entropy": lambda move: F.cross_entropy(move(ramp(2, 2)), INDEX, weight=ramp(2)),
    "mse": lambda move: nn.MSELoss()(move(ramp(2)), ramp(2) * 2),
    "meshgrid": lambda move: torch.meshgrid(move(ramp(2)), ramp(3), indexing="ij")[1],
    "take_along_dim": lambda move: torch.take_along_dim(move(ramp(2)), INDEX),
    "block_diag": lambda move: torch.block_diag(move(ramp(2)), ramp(2)),
    "lengths": lambda move: (
        nn.utils.rnn.pack_padded_sequence(move(ramp(2, 2)), move(INDEX + 1)).data
    ),
    "grad_outputs": lambda move: torch.autograd.grad(
        (x := move(ramp(2)).requires_grad_()) * x, x, ramp(2)
    )[0],
    "index": lambda move: ramp(2, 3)[move(INDEX)],
    "mask": lambda move: ramp(2)[move(INDEX > 0)],
    "distribution": lambda move: torch.distributions.Normal(ramp(2), ramp(2)).log_prob(
        move(ramp(2))
    ),
    "foreach": lambda move: torch._foreach_add([move(ramp(2))] * 2, [move(ramp(2)), ramp(2)])[1],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_mixed_operands_meet_on_the_accelerator(name):
    expected = CASES[name](lambda t: t)
    with fails_without_patch():
        CASES[name](lambda t: t.to("mps"))
    mpsshim.enable("device_align")
    actual = CASES[name](lambda t: t.to("mps"))
    assert actual.is_mps and recorded()
    same(actual, expected)


# Unpatched, these crash the process: see tests/simulator/test_aborts_and_waits.py.
SOLVES = {
    "triangular": lambda move: torch.linalg.solve_triangular(
        torch.eye(2) * 2, move(ramp(2, 2)), upper=True
    ),
    "general": lambda move: torch.linalg.solve(A=move(torch.eye(2) + 1), B=ramp(2)),
    "in a distribution": lambda move: torch.distributions.MultivariateNormal(
        ramp(2), scale_tril=torch.eye(2) * 2
    ).log_prob(move(ramp(3, 2))),
}


@pytest.mark.parametrize("name", SOLVES)
def test_a_kernel_that_checks_no_devices_never_sees_two(name):
    mpsshim.enable("device_align", "missing_ops")  # `solve` has a kernel from torch 2.7
    same(SOLVES[name](lambda t: t.to("mps")), SOLVES[name](lambda t: t))


def test_nor_does_it_under_a_mode_or_for_a_subclass():
    class Tagged(torch.Tensor):
        pass

    mpsshim.enable("device_align")
    solve = SOLVES["triangular"]
    same(solve(lambda t: t.to("mps").as_subclass(Tagged)), solve(lambda t: t))
    with torch.device("cpu"):
        same(solve(lambda t: t.to("mps")), solve(lambda t: t))


def test_mixtures_that_torch_allows_are_left_alone():
    mpsshim.enable("device_align")
    x = ramp(2, 2).to("mps")
    x[INDEX] = x.clone()
    x[0] = ramp(2)
    assert [t.device.type for t in torch.broadcast_tensors(x, ramp(2))] == ["mps", "cpu"]
    packed = nn.utils.rnn.pack_padded_sequence(ramp(2, 2, 2).to("mps"), INDEX + 1)
    assert nn.GRU(2, 2).to("mps")(packed)[0].data.is_mps and recorded() == []


@pytest.mark.parametrize(("home", "away"), [("cpu", "mps"), ("mps", "cpu")])
def test_targets_are_written_once_and_stay(home, away):
    mpsshim.enable("device_align")
    target = alias = torch.zeros(2, device=home)
    one = torch.ones(2, device=away)
    target += one
    target.addcmul_(one, one)
    target[INDEX.to(away)] = target + one
    torch._foreach_add_([target, target], [one.to(home), one])
    assert target is alias and target.device.type == home and target.tolist() == [5, 5]
    assert torch.add(one, one, out=target) is target and target.tolist() == [2, 2]


def test_a_stray_batch_norm_keeps_its_statistics():
    mpsshim.enable("device_align")
    stray, reference = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    for _ in range(2):
        same(stray(ramp(4, 2).to("mps")), reference(ramp(4, 2)))
    same(stray.state_dict(), reference.state_dict())


def test_gradients_reach_strays_on_their_own_device():
    def gradients(device):
        layer, wide, table = (
            module(nn.Linear, 2, 2),
            f64(1, 2).requires_grad_(),
            ramp(2).requires_grad_(),
        )
        scalar = f64(2)[0].requires_grad_()
        for _ in range(2):
            y = layer(ramp(2).to(device)) * wide * table[INDEX.to(device)]
            (y.square().sum() * scalar).backward()
        return layer.weight.grad, wide.grad, table.grad, scalar.grad

    mpsshim.enable("device_align")
    torch.testing.assert_close(gradients("mps"), gradients("cpu"), rtol=1e-4, atol=1e-5)


def test_an_optimizers_state_is_left_where_it_is_while_disabled():
    mpsshim.enable("device_align")
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], 0.1, foreach=True)
    optimizer.state[weight]["momentum_buffer"] = mps(1.0, 1.0)
    with mpsshim.disabled():
        optimizer.step()
    assert optimizer.state[weight]["momentum_buffer"].is_mps
    optimizer.step()
    assert optimizer.state[weight]["momentum_buffer"].is_cpu


def test_numpy():
    with fails_without_patch(TypeError, match="numpy"):
        np.asarray(mps(1.0))
    mpsshim.enable("device_align")
    assert np.asarray(mps(1.0, 2.0)).tolist() == mps(1.0, 2.0).numpy().tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="requires grad"):
        mps(1.0).requires_grad_().numpy()


def test_in_a_thread_that_was_already_running():
    go, results = threading.Event(), []
    thread = threading.Thread(target=lambda: (go.wait(), results.append(mps(1.0) + torch.ones(1))))
    thread.start()
    mpsshim.enable("device_align")
    go.set()
    thread.join()
    assert results[0].item() == 2


@pytest.mark.parametrize(
    "message",
    [
        "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cuda:1!",
        "Expected all tensors to be on the same device, but got weight is on cpu, different from other tensors on mps:0",
        "Placeholder storage has not been allocated on MPS device!",
        "Passed CPU tensor to MPS op",
        "Tensor for argument bias is on cpu but expected on mps",
        "Input type (MPSFloatType) and weight type (torch.FloatTensor) should be the same",
        "slow_conv2d_forward_mps: input(device='cpu') and weight(device=mps:0')  must be on the same device",
        "indices should be either on cpu or on the same device as the indexed tensor (cpu)",
        "torch.cat(): all input tensors must be on the same device. Received mps:0 and cpu",
    ],
)
def test_every_wording_of_the_real_backend_is_known(message):
    assert calls._MIXED.search(message)


surrogate = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))


def test_the_report_names_the_stray_the_line_and_the_fix():
    mpsshim.enable("device_align")
    surrogate(mps(1.0, 2.0))
    (event,) = recorded()
    assert "surrogate.0.weight" in event.names and event.site.startswith(__file__)
    assert "surrogate" in event.advice and ".to('mps:0')" in event.advice


def test_it_changes_nothing_else():
    mpsshim.enable("device_align")
    assert torch.tensor([torch.tensor(1.0), torch.tensor(2.0)]).tolist() == [1, 2]
    assert (mps(1.0) * torch.tensor(2.0)).item() == 2 and (mps(1.0) == None) is False  # noqa: E711
    with pytest.raises(RuntimeError, match="must match the size"):
        torch.ones(2, device="mps") + torch.ones(3, device="mps")
    with pytest.raises(TypeError, match="unsupported operand"):
        mps(1.0) + "text"
    assert recorded() == []


@pytest.mark.parametrize("option", [pytest.param("fused", marks=fuses_optimizers), "foreach"])
def test_an_optimizer_whose_state_was_left_behind(option):
    def fit(second_device):
        layer = module(nn.Linear, 2, 2).to(second_device)
        optimizer = torch.optim.Adam(layer.parameters(), 0.1, **{option: True})
        for _ in range(2):
            optimizer.zero_grad()
            layer(ramp(2).to(layer.weight.device)).square().sum().backward()
            optimizer.step()
            layer.cpu()
        return layer.weight

    with fails_without_patch(RuntimeError, "same device"):
        fit("mps")
    mpsshim.enable("device_align")
    same(fit("mps"), fit("cpu"))


@fuses_optimizers
def test_a_fused_op_with_operands_on_two_devices():
    def step(device):
        weight, velocity = torch.ones(2, device=device), torch.ones(2)
        options = {"dampening": 0, "nesterov": False, "maximize": False, "is_first_step": False}
        torch._fused_sgd_(
            [weight], [ramp(2)], [velocity], weight_decay=0, momentum=0.5, lr=0.1, **options
        )
        return weight, velocity

    mpsshim.enable("device_align")
    same(step("mps"), step("cpu"))
