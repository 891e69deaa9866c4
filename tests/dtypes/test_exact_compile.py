"""`torch.compile`, `torch.export` and `torch.fx` under exact float64."""

import pytest
import torch
from exactness import F64, assert_as_on_cpu, data, network
from helpers import REFUSED, recorded, run
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils.checkpoint import checkpoint

import mpsshim
from mpsshim.dtypes.hosted.compiling import NOT_COMPILED

F32 = torch.float32
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def patched(fresh_start):
    mpsshim.enable("narrow_float64")
    torch.compiler.reset()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * torch.ones(3, device=x.device)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def with_factories(x):
    like = {"dtype": x.dtype, "device": x.device}
    return x.sin() * torch.full((3,), 0.1, **like) + torch.tensor(0.1, **like), x > 1


def widening(x):
    wide = x.double() * 0.1 + torch.ones(3, dtype=F64, device=x.device)
    return wide + x.sum(dtype=F64), wide.float()


def beside_float32(x):
    return x.sin() * torch.ones(3, device=x.device)


def with_a_break(x):
    y = x.double().exp()
    return y * 2 if y.sum().item() > 0 else y


CASES = {
    "factories": (with_factories, F64),
    "widened inside": (widening, F32),
    "custom function": (lambda x: (Square.apply(x),), F64),
    "checkpoint": (lambda x: (checkpoint(beside_float32, x, use_reentrant=False),), F64),
}


def with_gradient(function, device, dtype):
    x = data(device, 3, dtype=dtype).requires_grad_()
    results = function(x)
    results[0].sum().backward()
    return results, x.grad


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "backend"),
    [*((case, "aot_eager") for case in CASES), ("factories", "eager"), ("factories", "inductor")],
)
def test_whole_graphs(case, backend):
    function, dtype = CASES[case]
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    with mpsshim.float64("exact"):
        for _ in range(2):
            actual = with_gradient(compiled, "mps", dtype)
            assert_as_on_cpu(actual, with_gradient(function, "cpu", dtype))
    assert [event.count for event in recorded() if event.what == NOT_COMPILED] == [1]


def test_graph_breaks():
    with mpsshim.float64("exact"):
        actual = with_gradient(torch.compile(with_a_break, backend="aot_eager"), "mps", F32)
    assert_as_on_cpu(actual, with_gradient(with_a_break, "cpu", F32))


def test_training_after_the_region():
    def train(model, parameters, x):
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        for rows in (2, 3, 4):  # the shape becomes dynamic
            optimizer.zero_grad()
            model(x[:rows]).square().sum().backward()
            optimizer.step()
        return parameters

    with mpsshim.float64("exact"):
        model, x = network("mps"), data("mps", 5, 3)
    compiled, on_cpu = torch.compile(model, backend="aot_eager", fullgraph=True), network("cpu")
    expected = train(on_cpu, list(on_cpu.parameters()), data("cpu", 5, 3))
    assert_as_on_cpu(train(compiled, list(model.parameters()), x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F64, F32])
def test_a_compiled_optimizer(dtype):
    def stepped(device):
        parameter = torch.nn.Parameter(data(device, 3, dtype=dtype))
        parameter.grad = data(device, 3, dtype=dtype)
        torch.compile(torch.optim.Adam([parameter]).step, backend="eager")()
        return parameter

    with mpsshim.float64("exact"):
        assert_as_on_cpu(stepped("mps"), stepped("cpu"))


def test_float64_data_into_a_float32_model():
    compiled = torch.compile(network("mps", F32), backend="aot_eager", fullgraph=True)
    with mpsshim.float64("exact"):
        actual = compiled(data("mps", 5, 3))
    assert_as_on_cpu(actual, network("cpu", F32)(data("cpu", 5, 3, dtype=F32)))
    assert any(event.kind == "narrowed" for event in recorded())


def test_each_mode_gets_its_own_graph():
    compiled = torch.compile(lambda x: x.double() * 0.1, backend="aot_eager", fullgraph=True)
    x = data("mps", 3, dtype=F32)
    for mode, dtype in 2 * [("narrow", F32), ("exact", F64)]:
        with mpsshim.float64(mode):
            assert_as_on_cpu(compiled(x), x.cpu().to(dtype) * 0.1)


@pytest.mark.slow
def test_other_code_stays_compiled():
    """Also after the same function has been given a hosted tensor."""
    dtypes = []

    def backend(graph, inputs):
        dtypes.append(inputs[0].dtype)
        return graph

    def function(x):
        return torch.func.vmap(torch.func.grad(lambda t: t.sin().sum()))(x) + Square.apply(x.data)

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    with mpsshim.float64("exact"):
        for dtype in (F64, F32):
            expected = function(data("cpu", 2, 3, dtype=dtype))
            assert_as_on_cpu(compiled(data("mps", 2, 3, dtype=dtype)), expected)
        assert compiled(data("cpu", 2, 3)).is_cpu
    assert dtypes == [F32, F64]


def test_fake_tensors_are_not_hosted():
    with mpsshim.float64("exact"):
        real = data("mps", 3)
        with FakeTensorMode() as mode:
            made = torch.ones(3, device="mps").double(), torch.ones(3, dtype=F64, device="mps")
            results = (*made, mode.from_tensor(real) * 2)
    assert [(type(t), t.dtype, t.device.type) for t in results] == 3 * [(FakeTensor, F64, "mps")]


@pytest.mark.parametrize("strict", [True, False])
def test_export(strict):
    class Widening(torch.nn.Module):
        def forward(self, x):
            return x.double() * 0.1

    with mpsshim.float64("exact"):
        x = data("mps", 5, 3)
        exported = torch.export.export(network("mps"), (x,), strict=strict).module()
        assert_as_on_cpu(exported(x), network("cpu")(x.cpu()))
        widening = torch.export.export(Widening(), (x.float(),), strict=strict).module()
        with pytest.raises(REFUSED, match="float64"):
            widening(x.float())


def test_symbolic_trace():
    with mpsshim.float64("exact"):
        traced = torch.fx.symbolic_trace(network("mps"))
        assert_as_on_cpu(traced(data("mps", 5, 3)), network("cpu")(data("cpu", 5, 3)))
        actual = torch.fx.symbolic_trace(lambda x: x.double() * 0.1)(data("mps", 3, dtype=F32))
    assert_as_on_cpu(actual, data("cpu", 3, dtype=F32).double() * 0.1)


@pytest.mark.slow
def test_the_compiler_is_imported_after_exact_is_selected():
    code = """
        import sys, torch
        wide = torch.nn.Linear(2, 2).to("mps", torch.float64)
        assert "torch._dynamo" not in sys.modules
        for model in (wide, torch.nn.Linear(2, 2).to("mps")):
            def function(x):
                inner = torch.func.vmap(torch.func.grad(lambda t: t.sin().sum()))(x)
                return model(inner) + x.data
            x = model.weight.detach()
            result = torch.compile(function, backend="aot_eager", fullgraph=True)(x)
            print(result.dtype, result.device, torch.allclose(result, function(x)))
    """
    lines = run(code, MPSSHIM=1, MPSSHIM_FLOAT64="exact").stdout.splitlines()
    assert lines == ["torch.float64 mps:0 True", "torch.float32 mps:0 True"]
