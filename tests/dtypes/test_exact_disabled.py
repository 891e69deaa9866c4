"""Hosted tensors in and after `mpsshim.disabled()`."""

import contextlib

import pytest
import torch
from exactness import assert_as_on_cpu, data
from torch import nn

import mpsshim


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(result := x.exp(), scale)
        return result

    @staticmethod
    def backward(context, grad):
        result, scale = context.saved_tensors
        assert grad.device == result.device == scale.device
        return grad * result * scale, None


def custom_function(x, single):
    return torch.autograd.grad(Exp.apply(x.requires_grad_(), single).sum(), x)


def parameter(x, single):
    weight = nn.Parameter(x)
    assert issubclass(type(weight), nn.Parameter)
    (weight * single).sum().backward()
    torch.optim.Adam([weight], 0.1, foreach=True).step()
    return weight


def new_data(x, single):
    single.data = x
    return single * 2


def backward(x, single):
    x.requires_grad_().register_hook(lambda grad: grad * single.detach())
    (x * single.requires_grad_()).backward(single.detach())
    return x.grad, single.grad


PROGRAMS = {
    "ops": lambda x, single: (x * single, x.float(), x.data, torch.cat([x, single])),
    "vmap": lambda x, single: torch.vmap(torch.sin)(x),
    "grad": lambda x, single: torch.func.grad(lambda a: (a * single).square().sum())(x),
    **{f.__name__: f for f in (custom_function, parameter, new_data, backward)},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "after"])
def test_hosted_tensors_and_disabled(name, is_inside):
    def operands(device):
        with mpsshim.float64("exact"):
            return data(device, 3), data(device, 3, dtype=torch.float32)

    mpsshim.enable()
    expected, given = PROGRAMS[name](*operands("cpu")), operands("mps")
    with mpsshim.disabled():
        pass
    with mpsshim.disabled() if is_inside else contextlib.nullcontext():
        assert_as_on_cpu(PROGRAMS[name](*given), expected)
