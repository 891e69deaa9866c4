import io

import pytest
import torch
import torch.nn.functional as F
from helpers import counting, recorded, same

import mpsshim
from mpsshim import simulator
from mpsshim.pytorch import kernels

CONVOLUTIONS = {
    "plain": (F.conv2d, (2, 3, 17, 13), (4, 3, 3, 3), {"padding": 1}),
    "strided": (
        F.conv2d,
        (1, 4, 20, 19),
        (4, 2, 3, 2),
        {"stride": (2, 3), "dilation": 2, "padding": 5, "groups": 2},
    ),
    "1-D": (F.conv1d, (2, 2, 300), (3, 2, 5), {"stride": 2}),
    "3-D": (F.conv3d, (1, 2, 7, 6, 8), (2, 2, 3, 3, 3), {"padding": 2}),
    "channels": (F.conv1d, (1, 400, 1), (3, 400, 1), {}),
    "transposed": (
        F.conv_transpose2d,
        (1, 4, 9, 8),
        (4, 3, 3, 3),
        {"stride": 2, "padding": 3, "output_padding": 1, "groups": 2},
    ),
}


@pytest.mark.simulator
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_huge_convolution_is_tiled(name):
    function, input_shape, weight_shape, options = CONVOLUTIONS[name]
    x, weight = torch.randn(input_shape), torch.randn(weight_shape)
    bias = torch.randn(function(x, weight, **options).size(1))

    def convolve(device):
        leaves = [t.to(device, copy=True).requires_grad_() for t in (x, weight, bias)]
        result = function(*leaves, **options)
        return result, *torch.autograd.grad(result.sin().sum(), leaves)

    with simulator.convolution_limit(150):
        with pytest.raises(NotImplementedError, match="convolution_overrideable not implemented"):
            convolve("mps")
        mpsshim.enable("kernel_limits")
        with counting() as used:
            actual = convolve("mps")
    same(actual, convolve("cpu"), atol=1e-3)
    assert used["transfers"] == 3


def test_uneven_pooling_keeps_a_nan_in_its_own_cell():
    mpsshim.enable("kernel_limits")
    x = torch.randn(1, 2, 7, 5)
    x[0, 0, 0, 0] = torch.nan
    same(F.adaptive_avg_pool2d(x.to("mps"), 3), F.adaptive_avg_pool2d(x, 3), equal_nan=True)
    same(F.adaptive_avg_pool1d(torch.ones(2, 7, device="mps"), 3), torch.ones(2, 3))


def test_float8_is_widened_and_recorded():
    small = torch.tensor([0.5, 448.0]).to(torch.float8_e4m3fn)
    with pytest.raises(TypeError, match="Float8"):
        small.to("mps").float()
    mpsshim.enable("kernel_limits")
    file = io.BytesIO()
    torch.save(small, file)
    file.seek(0)
    for t in (small.to("mps"), torch.load(file, map_location="mps", weights_only=True)):
        assert (t.dtype, t.tolist()) == (torch.float16, [0.5, 448])
    rounded = torch.tensor([1.1], device="mps").to(torch.float8_e4m3fn)
    assert rounded.item() == torch.tensor(1.1).to(torch.float8_e4m3fn).item()
    assert "float8_e4m3fn became float16" in recorded()[0].what


def forward_mode(model, x):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent


def second_order(model, x):
    leaf = x.clone().requires_grad_()
    (grad,) = torch.autograd.grad(model(leaf).square().sum(), leaf, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), leaf)[0]


@pytest.mark.parametrize("derivative", [forward_mode, second_order])
def test_derivatives_through_linear_and_max_pool(derivative):
    model = torch.nn.Sequential(torch.nn.MaxPool2d(2), torch.nn.Linear(2, 3))
    x = torch.randn(1, 4, 4)
    expected = derivative(model, x)
    with pytest.raises(RuntimeError, match="max_pool2d"):
        derivative(model.to("mps"), x.to("mps"))
    mpsshim.enable("kernel_limits")
    same(derivative(model, x.to("mps")), expected)
    assert not kernels.is_ours("aten::linear")
