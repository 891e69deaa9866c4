"""Under `exact`: modules, gradients, hooks, custom functions and optimizers."""

import copy
import inspect

import pytest
import torch
from helpers import TORCH, assert_as_on_cpu, counting, f64, fuses_optimizers
from torch import nn
from torch.utils.checkpoint import checkpoint

import mpsshim

F64 = torch.float64

pytestmark = pytest.mark.usefixtures("exact")


def leaf(device, dtype=F64):
    return torch.rand(3, dtype=dtype).to(device).requires_grad_()


def test_a_module_keeps_its_parameters_through_every_move():
    model = nn.Linear(2, 2).double()
    model(f64(1, 2)).sum().backward()
    weight, values = model.weight, model.weight.tolist()
    for move, device, dtype in (
        (lambda: model.to("mps"), "mps", F64),
        (model.cpu, "cpu", F64),
        (lambda: model.to(f64(1).to("mps")), "mps", F64),
        (model.float, "mps", torch.float32),
        (model.double, "mps", F64),
    ):
        move()
        assert model.weight is weight and isinstance(weight, nn.Parameter)
        assert {(t.device.type, t.dtype) for t in (weight, weight.grad)} == {(device, dtype)}
        assert weight.tolist() == values


def test_lazy_meta_and_parametrized_modules():
    def program(device):
        lazy = nn.LazyLinear(2, dtype=F64).to(device)
        empty = nn.Linear(2, 2, dtype=F64, device="meta").to_empty(device=device)
        empty.reset_parameters()
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2, dtype=F64, device=device))
        return normed(empty(lazy(leaf(device)))), lazy.weight

    assert_as_on_cpu(program)


def test_gradients_reach_each_leaf_in_its_own_place():
    def gradients(device):
        leaves = leaf(device), leaf(device, torch.float32), leaf("cpu")
        loss = (leaves[0] * leaves[1] * leaves[2].to(device)).square().sum()
        found = torch.autograd.grad(loss, leaves, retain_graph=True)
        loss.backward()
        assert found[2].is_cpu and leaves[2].grad.is_cpu
        return found[:2], leaves[0].grad, leaves[1].grad, leaves[2].grad.tolist()

    assert_as_on_cpu(gradients)


def test_seeds_from_the_other_place():
    def program(device):
        x, y = leaf(device), leaf(device, torch.float32)
        (x * 2).backward(y.detach())
        (y * 2).backward(x.detach())
        return x.grad, y.grad

    assert_as_on_cpu(program)


def test_gradcheck_and_second_derivatives():
    x = leaf("mps")
    assert torch.autograd.gradcheck(torch.logcumsumexp, (x, 0), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda t: t.sin().prod(), x)


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        result = x.double().exp()
        context.save_for_backward(result, scale)
        return result * scale, x

    @staticmethod
    def backward(context, grad, through):
        result, scale = context.saved_tensors
        assert grad.device == result.device == through.device == scale.device
        return grad * result * scale.double() + through, None


@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_custom_functions_in_a_region_that_has_ended(dtype, monkeypatch):
    monkeypatch.delenv("MPSSHIM_FLOAT64")

    def program(device):
        with mpsshim.float64("exact"):
            x = leaf(device, dtype)
            results = Exp.apply(x, torch.full((3,), 0.3, device=device))
        sum(results).sum().backward()
        return results, x.grad

    assert_as_on_cpu(program)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, grad):
        return grad


def test_a_gradient_shares_no_memory_with_what_python_returned():
    def program(device):
        a, b, hooked, constant = leaf(device), leaf(device), leaf(device), leaf(device).detach()
        hooked.register_hook(lambda grad: constant)
        for _ in range(2):
            total = StraightThrough.apply(a) + StraightThrough.apply(b) + hooked
            (total * constant).sum().backward()
        return a.grad, b.grad, hooked.grad, constant

    assert_as_on_cpu(program)


def test_hooks():
    def program(device):
        seen, layer, x = [], nn.Linear(3, 2).to(device, F64), leaf(device)
        layer.register_full_backward_hook(lambda _, inputs, outputs: seen.append(inputs + outputs))
        layer.register_full_backward_pre_hook(lambda _, outputs: (outputs[0] / 3,))
        layer.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad))
        x.register_hook(lambda grad: (seen.append(grad), grad * torch.ones(3, device=device))[1])
        y = layer(x)
        y.retain_grad()
        y.square().sum().backward()
        return seen, x.grad, y.grad

    assert_as_on_cpu(program)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_in_a_region_that_has_ended(reentrant, monkeypatch):
    monkeypatch.delenv("MPSSHIM_FLOAT64")

    def program(device):
        def block(a, b):
            return (a * b.double().sin() + torch.ones(3, device=a.device)).exp()

        with mpsshim.float64("exact"):
            x, y = leaf(device), leaf(device, torch.float32)
            result = checkpoint(block, x.exp(), y, use_reentrant=reentrant)
        result.sum().backward()
        return x.grad, y.grad

    assert_as_on_cpu(program)


def test_checkpointing_saves_a_constant():
    def program(device):
        x = leaf(device)
        checkpoint(torch.mul, x.detach() + 1, x, use_reentrant=False).sum().backward()
        return x.grad

    assert_as_on_cpu(program)


OPTIMIZERS = [
    pytest.param(name, option, marks=fuses_optimizers if option == "fused" else ())
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam", "Muon")
    for option in (None, "foreach", "fused")
    if option is None or option in inspect.signature(kind).parameters
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "option"), OPTIMIZERS)
def test_every_optimizer_with_its_state_saved_half_way(name, option, monkeypatch):
    def program(device):
        monkeypatch.setenv("MPSSHIM_FLOAT64", "exact")
        parameters = [nn.Parameter(leaf(device)), nn.Parameter(leaf(device, torch.float32))]
        if name == "LBFGS" or (option == "fused" and (name == "Adagrad" or TORCH < 6)):
            del parameters[1]  # it takes one dtype, or MPS has no such kernel
        monkeypatch.setenv("MPSSHIM_FLOAT64", "exact" if name == "LBFGS" else "narrow")
        options = {option: True} if option else {}
        options |= {"momentum": 0.9} if name == "SGD" else {}

        def closure():
            optimizer.zero_grad()
            loss = sum(p.cosh().sum() for p in parameters)
            loss.backward()
            return loss

        optimizer = getattr(torch.optim, name)(parameters, lr=0.1, **options)
        optimizer.step(closure)
        state = copy.deepcopy(optimizer.state_dict())
        optimizer = getattr(torch.optim, name)(parameters, lr=0.1, **options)
        optimizer.load_state_dict(state)
        for _ in range(2):
            optimizer.step(closure)
        return parameters

    assert_as_on_cpu(program)


@pytest.mark.skipif(TORCH < 5, reason="torch 2.4 has no autocast on MPS")
def test_scaling_clipping_and_autocast():
    def program(device):
        parameters = [nn.Parameter(leaf(device)), nn.Parameter(leaf(device, torch.float32))]
        optimizer, scaler = torch.optim.SGD(parameters, lr=0.1), torch.amp.GradScaler(device)
        for poison in (1, torch.inf, 1):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = parameters[0] @ parameters[0] * poison + parameters[1].sum()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(parameters, 1.0)
            nn.utils.clip_grad_value_(parameters, 0.5)
            scaler.step(optimizer)
            scaler.update()
        return parameters, norm, scaler.get_scale()

    assert_as_on_cpu(program)


@pytest.mark.simulator
@pytest.mark.unchecked
def test_a_loss_that_widens_once_crosses_no_more_than_one_fixed_by_hand():
    def transfers(widen, target):
        model, x = nn.Linear(2, 1).to("mps"), torch.ones(4, 2, device="mps")
        with counting() as used:
            for _ in range(3):
                y = widen(model(x))
                ((y - target).square() + y.abs()).mean().backward()
        return used["transfers"]

    by_hand = transfers(lambda y: y.cpu().double(), f64(1))
    assert transfers(torch.Tensor.double, f64(1).to("mps")) == by_hand == 6
