import copy
import io

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import TORCH, counting, fails_without_patch, has_torchscript, recorded, run, same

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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    "dtype", [torch.float8_e5m2] + [torch.float8_e4m3fn] * (TORCH < 15), ids=str
)
def test_float8_is_widened_and_recorded(dtype):
    small = torch.tensor([0.5, 448.0]).to(dtype)
    with fails_without_patch(TypeError, "Float8"):
        small.to("mps").float()
    mpsshim.enable("kernel_limits")
    file = io.BytesIO()
    torch.save(small, file)
    file.seek(0)
    for t in (small.to("mps"), torch.load(file, map_location="mps", weights_only=True)):
        assert (t.dtype, t.tolist()) == (torch.float16, [0.5, 448])
    rounded = torch.tensor([1.1], device="mps").to(dtype)
    assert rounded.item() == torch.tensor(1.1).to(dtype).item()
    assert f"{dtype} became float16".removeprefix("torch.") in recorded()[0].what


@pytest.mark.parametrize(("name", "first"), [("float8_e4m3fn", 15), ("float8_e8m0fnu", 16)])
def test_a_float8_that_mps_has_is_left_as_it_is(name, first, tmp_path):
    if first > TORCH:
        pytest.skip("MPS lacks it")
    dtype, file = getattr(torch, name), str(tmp_path / "weights.safetensors")
    small = torch.tensor([0.5, 256.0]).to(dtype)
    safetensors.torch.save_file({"w": small}, file)
    mpsshim.enable()
    loaded = safetensors.torch.load_file(file, device="mps")["w"]
    for t in (small.to("mps"), small.float().to("mps").to(dtype), loaded):
        assert (t.dtype, t.is_mps, t.float().tolist()) == (dtype, True, [0.5, 256])
    assert not recorded()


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
    with fails_without_patch(RuntimeError, "max_pool2d"):
        derivative(model.to("mps"), x.to("mps"))
    mpsshim.enable("kernel_limits")
    same(derivative(model, x.to("mps")), expected)
    assert not kernels.is_ours("aten::linear")


def test_an_earlier_second_derivative_leaves_a_first_one_to_the_same_kernels():
    pool, x = torch.nn.MaxPool2d(2), torch.randn(1, 4, 4, device="mps")

    def ops_of_a_pass():
        with torch.profiler.profile() as profile:
            gradient = with_gradients(pool, x, "mps")[1]
        return gradient, {event.name for event in profile.events()}

    expected, ops = ops_of_a_pass()
    mpsshim.enable("kernel_limits")
    second_order(pool, x)
    actual, ops_afterwards = ops_of_a_pass()
    assert actual.equal(expected) and ops_afterwards == ops
    with mpsshim.disabled(), fails_without_patch(RuntimeError, "max_pool2d"):
        second_order(pool, x)


@pytest.mark.slow
def test_mps_is_first_used_inside_a_forward_mode_level():
    code = """
        import mpsshim, torch
        from mpsshim.pytorch import kernels
        def pool(x):
            return torch.nn.functional.max_pool2d(x.to("mps"), 2)
        x = torch.arange(4.0).view(1, 2, 2)
        print(torch.func.jvp(pool, (x,), (2 * x,))[1].item(), kernels.is_ours("aten::linear"))
    """
    assert run(code).stdout.split() == ["6.0", "False"]


def with_gradients(function, x, device):
    leaf = x.to(device, copy=True).requires_grad_()
    results = torch.utils._pytree.tree_leaves(function(leaf))
    return *results, *torch.autograd.grad(sum(r.abs().sum() for r in results), leaf)


COMPLEX = {
    "cholesky": lambda a: torch.linalg.cholesky(a @ a.mH),
    "solve": lambda a: torch.linalg.solve(a, a[0].conj()),
    "slogdet": lambda a: torch.linalg.slogdet(a).logabsdet,
    "lu": lambda a: torch.linalg.lu(a)[1:],
    "qr": lambda a: torch.linalg.qr(a).R,
    "var": lambda a: a.conj().var(0, keepdim=True),
    "std_mean": lambda a: torch.std_mean(input=a, dim=1, correction=0),
    "std of a constant": lambda a: a[:1].expand(2, 3).std(0),
    "power": lambda a: (a**a, 2**a, a.clone().pow_(a.detach().real)),
    "unfold": lambda a: F.unfold(a[None], 2),
    "addmm": lambda a: a.clone().addmm_(a, a, alpha=2j),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPLEX)
def test_complex_ops_forward_and_backward(name):
    a = torch.randn(3, 3, dtype=torch.complex64)
    expected = with_gradients(COMPLEX[name], a, "cpu")
    in_2_15 = ("var", "std_mean", "std of a constant", "power", "solve", "slogdet", "lu", "addmm")
    is_mended = TORCH >= 15 and name in (*in_2_15, "cholesky")
    is_on_cpu = TORCH < 8 and name == "unfold"  # a Mac itself sends the backward there
    if not (is_mended or is_on_cpu):
        with fails_without_patch((RuntimeError, AssertionError)):
            same(with_gradients(COMPLEX[name], a, "mps"), expected)
    mpsshim.enable()
    actual = with_gradients(COMPLEX[name], a, "mps")
    same(actual, expected, rtol=1e-3, atol=1e-4)
    assert [(t.dtype, t.is_mps) for t in actual] == [(t.dtype, True) for t in expected]
    assert is_mended or recorded()


def test_complex_variance_stays_on_the_device(monkeypatch):
    monkeypatch.setenv("MPSSHIM_STRICT", "cpu")
    mpsshim.enable("kernel_limits")
    a, out = torch.randn(3, 4, dtype=torch.complex64), torch.empty(0, device="mps")
    assert torch.std(a.to("mps"), 1, out=out) is out
    same(out, a.std(1))


def test_a_complex_power_is_right_for_a_subclass_and_under_a_default_device():
    class Subclass(torch.Tensor):
        pass

    mpsshim.enable("kernel_limits")
    a = torch.randn(3, dtype=torch.complex64)
    expected, z = a**a, a.to("mps")
    same((z.as_subclass(Subclass) ** z).as_subclass(torch.Tensor), expected)
    with torch.device("mps"):
        actual = z**z
    same(actual, expected)


def test_integer_linear_works_by_default():
    x = torch.arange(6).view(2, 3) + 2**25
    with fails_without_patch(match="linear for non-float"):
        F.linear(x.to("mps"), x.to("mps"))
    mpsshim.enable()
    result = F.linear(x.to("mps"), weight=x.to("mps"))
    assert result.is_mps and result.cpu().equal(F.linear(x, x))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_backward_which_adds_int64_offsets(mode):
    def gradient(device):
        table = torch.linspace(-1, 2, 15).view(5, 3).to(device).requires_grad_()
        words, offsets = (torch.tensor(x, device=device) for x in ([0, 1, 1, 3], [0, 1]))
        F.embedding_bag(words, table, offsets, mode=mode).square().sum().backward()
        return table.grad

    mpsshim.enable()
    same(gradient("mps"), gradient("cpu"))


@has_torchscript
def test_the_wrapped_hot_functions_can_be_scripted():
    mpsshim.enable("kernel_limits")
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.SiLU()), torch.randn(3)
    assert torch.jit.script(model)(x).equal(model(x))


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
@pytest.mark.parametrize("form", ["batch_first", "time_first", "unbatched", "packed"])
def test_lstm_with_projections(form):
    options = {"proj_size": 2, "bidirectional": True, "batch_first": form == "batch_first"}
    on_cpu, x = torch.nn.LSTM(3, 4, num_layers=2, **options), torch.randn(5, 2, 3)
    on_mps = copy.deepcopy(on_cpu).to("mps")

    def results(model, device):
        given = leaf = x.to(device, copy=True).requires_grad_()
        if form == "packed":
            given = torch.nn.utils.rnn.pack_padded_sequence(leaf, [3, 5], enforce_sorted=False)
        output, (h, c) = model(given[0] if form == "unbatched" else given)
        output = output.data if form == "packed" else output
        loss = output.sin().sum() + h.square().sum() + c.sum()
        return output, h, c, *torch.autograd.grad(loss, [leaf, *model.parameters()])

    if form != "packed":
        with fails_without_patch(match="LSTM with projections"):
            results(on_mps, "mps")
    mpsshim.enable("kernel_limits")
    same(results(on_mps, "mps"), results(on_cpu, "cpu"))
    assert [event.kind for event in recorded()] == ["workaround"] * (form != "packed")
