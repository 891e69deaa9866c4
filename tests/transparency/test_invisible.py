"""With the patches applied, torch behaves as it does without them."""

import copy
import inspect
import io
import pickle
import warnings

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from helpers import f64, has_torchscript, recorded, run, same
from torch import nn

import mpsshim
from mpsshim.patching.proxies import Handle

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True, params=["defaults", "device_align", "cuda"])
def patches(request, fresh_start):
    mpsshim.enable()
    if request.param != "defaults":
        mpsshim.enable(request.param)
    assert isinstance(torch.zeros, Handle)
    assert not any(record.state == "failed" for record in mpsshim.status().values())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        y = self.layer(x).to(torch.float32) + x.new_zeros(3) + torch.zeros(()) + torch.ones_like(x)
        z = torch.empty_like(y).copy_(y).type_as(x)
        return F.softmax(torch.cat([y, z]), -1).cumsum(0).sum(-1) * torch.norm(
            torch.mean(x @ x.t(), 0)
        )


@pytest.fixture(params=["cpu", "mps"])
def case(request):
    """A model, its input, and its output without the shim."""
    model, x = Model().to(request.param), torch.randn(2, 3).to(request.param)
    with mpsshim.disabled():
        return model, x, model(x)


@pytest.mark.slow
@has_torchscript
def test_torchscript(case):
    model, x, expected = case
    same(torch.jit.script(model)(x), expected)
    same(torch.jit.trace(model, x)(x), expected)


@pytest.mark.slow
def test_compile_in_one_graph(case):
    model, x, expected = case
    torch.compiler.reset()
    same(torch.compile(model, backend="aot_eager", fullgraph=True)(x), expected)


@pytest.mark.slow
def test_our_frames_are_never_compiled():
    graphs = []

    def function(x):
        torch._dynamo.graph_break()
        return (
            torch.compiler.disable(lambda: torch.zeros(2).to(torch.float64), recursive=False)() + x
        )

    torch.compiler.reset()
    compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(torch.ones(2)).dtype is torch.float64 and len(graphs) == 1


@pytest.mark.slow
def test_export(case):
    model, x, expected = case
    same(torch.export.export(model, (x,)).module()(x), expected)


@pytest.mark.slow
def test_fx(case):
    model, x, expected = case
    traced = torch.fx.symbolic_trace(model)
    assert "mpsshim" not in traced.code
    same(pickle.loads(pickle.dumps(traced))(x), expected)


@pytest.mark.slow
def test_functional_transforms(case):
    _, x, _ = case

    def function(row):
        return row.double().square().sum(dtype=torch.float64)

    same(torch.func.vmap(torch.func.grad(function))(x), 2 * x)
    same(torch.func.jvp(function, (x,), (x,))[1], 2 * x.square().sum())


@pytest.mark.slow
def test_meta_device_and_lazy_modules():
    with torch.device("meta"):
        assert torch.zeros(2, dtype=torch.float64).is_meta and nn.Linear(2, 2).weight.is_meta
    lazy = nn.LazyLinear(2).to("mps").to("cpu").double()
    assert lazy(f64(1, 2, 3)).dtype is torch.float64


@pytest.mark.slow
def test_tensor_subclasses_see_the_same_calls():
    seen = []

    class Logging(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    t = torch.ones(2).as_subclass(Logging)
    results = [t.to(torch.float64), torch.sum(t), t.double(), F.linear(t, t)]
    assert seen == [torch.Tensor.to, torch.sum, torch.Tensor.double, F.linear]
    assert seen[0] is torch.Tensor.to and seen[3] is F.linear
    assert all(type(result) is Logging for result in results)
    assert type(results[0].to("mps")) is Logging


@pytest.mark.slow
def test_names_docstrings_and_signatures():
    def describe():
        functions = (torch.zeros, torch.Tensor.to, nn.Module.to, Model().to, torch.ones(1).sum)
        signatures = [
            str(inspect.signature(f)) for f in (nn.Module.to, Model().to_empty, torch.norm)
        ]
        return [(f.__name__, f.__doc__, inspect.isroutine(f)) for f in functions], signatures

    patched = describe()
    mpsshim.disable()
    assert describe() == patched


@pytest.mark.slow
@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: pickle.loads(cloudpickle.dumps(x)),
    ],
)
def test_pickling_and_copying(clone, case):
    model, x, expected = case
    same(clone(model)(x), expected)
    same(clone(model.to)("cpu")(x.cpu()), expected)
    assert clone(torch.zeros) is torch.zeros and clone(torch.Tensor.to) is torch.Tensor.to
    assert clone(torch.ones(2).sum)() == 2
    assert clone(torch.amp.GradScaler("mps", 8.0)).get_scale() == 8
    assert clone(torch.Generator().manual_seed(5)).initial_seed() == 5


FUNCTIONS = "torch.add, torch.norm, torch.special.xlogy, torch.jit.load, F.softmax, nn.Module.to"


@pytest.mark.slow
def test_wrapped_functions_are_saved_as_the_same_bytes():
    yaml = pytest.importorskip("yaml")

    def saved():
        return [(pickle.dumps(f), cloudpickle.dumps(f), yaml.dump(f)) for f in eval(FUNCTIONS)]

    patched = saved()
    assert all(pickle.loads(pickle.dumps(f)) is f for f in eval(FUNCTIONS))
    mpsshim.disable()
    assert saved() == patched


@pytest.mark.slow
def test_a_function_that_warns_can_be_sent_to_a_worker():
    def task():
        return warnings

    assert pickle.loads(cloudpickle.dumps(task))() is warnings


@pytest.mark.slow
def test_warnings_point_at_the_caller():
    def lines():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            for _ in range(2):
                torch.tensor(torch.ones(1))
                torch.tensor(torch.ones(2))
                torch.range(0, 1)
        return [(w.filename, w.lineno, w.category) for w in caught]

    patched = lines()
    mpsshim.disable()
    assert patched == lines() and len(patched) == 3


@pytest.mark.slow
def test_the_cpu_keeps_float64_and_nothing_is_recorded():
    x = torch.tensor([0.1], dtype=torch.float64).to("cpu").double()
    assert torch.full((1,), 0.1, dtype=torch.float64).equal(x) and x.sum().item() == 0.1
    assert Model().double()(x.expand(2, 3)).dtype is torch.float64 and recorded() == []


@pytest.mark.slow
def test_what_is_saved_loads_without_mpsshim(install, tmp_path):
    model = nn.Sequential(nn.Linear(2, 2).double()).to("mps")
    model.make, model.activation, model.move = torch.zeros, F.linear, model.to
    whole, weights = tmp_path / "whole", io.BytesIO()
    torch.save(model, whole)
    torch.save(model.state_dict(), weights)
    assert b"mpsshim" not in whole.read_bytes() + weights.getvalue()
    code = f"""
        import importlib.util, torch
        assert importlib.util.find_spec("mpsshim") is None
        model = torch.load({str(whole)!r}, map_location="cpu", weights_only=False)
        print(model.move("cpu")(model.make(2)).tolist())
    """
    assert run(code, python=install("absent")).stdout.strip() == str(model[0].bias.tolist())
