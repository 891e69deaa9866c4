"""Nothing of the user's is judged by its name, and containers keep their class."""

import collections
import dataclasses

import pytest
import torch
from helpers import assert_as_on_cpu, f64, mps, needs, run
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils import _pytree as pytree

import mpsshim


@pytest.mark.slow
def test_a_users_module_is_not_taken_for_a_library(tmp_path):
    names = "ot mace gpytorch botorch torchdiffeq kornia neuralprocesses".split()  # noqa: SIM905
    for name in names:
        (tmp_path / f"{name}.py").touch()
    code = f"""
        import mpsshim, torch, {", ".join(names)}
        assert torch.ones(1).double().to("mps").dtype is torch.float32
        assert "failed" not in repr(mpsshim.status())
    """
    assert "warning" not in run(code, cwd=tmp_path).stderr


def overridable(name, body):
    def function(*args):
        if has_torch_function(args):
            return handle_torch_function(function, args, *args)
        return body(*args)

    function.__name__ = name
    return function


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize("name", ["cpu", "to", "zeros", "linear", "gather", "lambda_", "backward"])
def test_a_users_function_is_not_taken_for_torchs(name):
    def program(device):
        x = torch.tensor([0.5, 2.0], device=device, requires_grad=True)
        w, total = f64(1, 3).to(device), torch.zeros(2, device=device)
        result = overridable(name, lambda x, w, total: total.add_(1) * x * w.diff())(x, w, total)
        return result, total, torch.autograd.grad(result.sum(), x)

    assert_as_on_cpu(program)


@pytest.mark.usefixtures("exact")
def test_a_users_error_is_no_refusal_of_mixed_precision():
    calls = []

    def check(a, b):
        calls.append(a.dtype)
        if a.dtype is torch.float64:
            raise RuntimeError("mine")

    with pytest.raises(RuntimeError, match="mine"):
        overridable("check", check)(f64(1).to("mps"), mps(1.0))
    assert calls == [torch.float64]


@pytest.mark.usefixtures("exact")
def test_a_bad_value_is_not_hidden_by_narrowing():
    loss = torch.nn.functional.binary_cross_entropy
    with pytest.raises(RuntimeError):
        loss(f64(1 + 1e-12).to("mps"), mps(1.0))
    assert loss(f64(1.0).to("mps"), mps(1.0)).item() == 0


def test_float64_on_cpu_runs_a_users_function_once():
    calls = []
    ones = overridable("ones", lambda x: calls.append(x.dtype) or x.float() + 1)
    assert mpsshim.float64_on_cpu(lambda x: ones(x))(mps(1.0)).tolist() == [2]
    assert calls == [torch.float64]


@dataclasses.dataclass
class Registered:
    value: torch.Tensor


pytree.register_pytree_node(Registered, lambda r: ([r.value], None), lambda v, _: Registered(*v))


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Labelled(list):
    def __init__(self, label, *items):
        super().__init__(items)
        self.label = label


class Record(dict):
    pass


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


CONTAINERS = {
    "attributes": (lambda t: Attributes(value=t), lambda c: c.value),
    "named": (lambda t: collections.namedtuple("Named", "value")(t), lambda c: c.value),
    "torch's": (lambda t: t.max(0, True), lambda c: c.values),
    "default": (lambda t: collections.defaultdict(list, value=t), lambda c: c["value"]),
    "queue": (lambda t: collections.deque([t]), lambda c: c[0]),
    "registered": (lambda t: [Registered(t)], lambda c: c[0].value),
    "tuple": (lambda t: Pair(t, 1), lambda c: c[0]),
    "list": (lambda t: Labelled("a", t), lambda c: c[c.label == "b"]),
    "dict": (lambda t: Record(value=t), lambda c: c["value"]),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_keeps_its_class(name):
    pack, unpack = CONTAINERS[name]
    result = mpsshim.float64_on_cpu(lambda x: pack(x * 2))(mps(1.0))
    assert type(result).__name__ == type(pack(mps(1.0))).__name__
    assert unpack(result).is_mps and unpack(result).tolist() == [2]


@pytest.mark.slow
@needs("transformers")
def test_a_model_output():
    from transformers.modeling_outputs import BaseModelOutput

    result = mpsshim.float64_on_cpu(lambda x: BaseModelOutput(x * 2, attentions=(x,)))(mps(1.0))
    assert isinstance(result, BaseModelOutput) and result.hidden_states is None
    assert result.last_hidden_state.is_mps and result["attentions"][0].is_mps
    assert result[0].tolist() == [2]


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_users_function_returns_hosted_tensors_in_any_container(name):
    pack, unpack = CONTAINERS[name]
    result = unpack(overridable("pack", lambda x: pack(x * 2))(f64(1).to("mps")))
    assert (result.device.type, result.dtype, result.item()) == ("mps", torch.float64, 2)


@pytest.mark.usefixtures("exact")
@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="it gets copies")
def test_a_users_function_returns_true_views():
    small = mps(1.0, 2.0)
    overridable("head", lambda x, y: y[:1])(f64(1).to("mps"), small).zero_()
    assert small.tolist() == [0, 2]
