"""Small generated programs: unchanged on the CPU, and the CPU's results on `mps` under each setting."""

import itertools

import numpy as np
import pytest
import torch
from helpers import recorded
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import mpsshim

F64 = torch.float64
DTYPES = st.sampled_from([F64, F64, torch.float32, torch.int64])
SLOT = st.integers(0, 7)


class Tagged(torch.Tensor):
    pass


def backward(t):
    t.sum().backward(retain_graph=True)


def hooked(a, b):
    mask = b.detach().sum() > 2
    a.register_hook(lambda gradient: None if gradient is None else gradient * mask + 1)
    return a


def node_hooked(a, b):
    result, mask = a * 2, b.detach().sum() > 2
    if result.grad_fn is not None:
        result.grad_fn.register_prehook(lambda of: tuple(g if g is None else g * mask for g in of))
    return result


def trained(d, t, a, b):
    """A module with tied weights and a hook, which is made on the CPU and then moved and cast."""
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in "ab")).double()
    model[1].weight = torch.nn.init.constant_(model[0].weight, 0.25)
    model.register_buffer("mask", torch.eye(2, dtype=torch.bool))
    model[0].weight.register_hook(lambda gradient: gradient * model.mask)
    model.to(d).to(F64 if t is F64 else torch.float32)
    backward(model(a.to(model[0].weight.dtype, copy=True)))
    torch.optim.SGD(model.parameters(), 0.125, foreach=True).step()
    torch._foreach_mul_([w for w in model.state_dict().values() if w.is_floating_point()], 0.5)
    return model[0].weight.detach()


def looked_up(d, t, a, b):
    """The sparse gradient of an embedding."""
    table = torch.nn.Embedding(3, 2, sparse=True, _weight=torch.ones(3, 2)).to(d, t)
    backward(table(torch.tensor([2, 2], device=d)) * a)
    return table.weight.grad.to_dense()


def in_place(function, a, *rest):
    function(*rest)
    return a


# Each step is (name, dtype, slot, slot); it is given the device, the dtype and two tensors.
STEPS = {
    "full": lambda d, t, a, b: torch.full((2, 2), 3, dtype=t, device=d),
    "arange": lambda d, t, a, b: torch.arange(1, 3, dtype=t, device=d),
    "numpy": lambda d, t, a, b: torch.tensor(np.array([[0.3, 1.7], [2.1, 0.9]]), device=d),
    "moved": lambda d, t, a, b: torch.tensor([1.25, 2.5], dtype=t).to(d),
    "leaf": lambda d, t, a, b: (a.detach() * 1.5).requires_grad_(),
    "like": lambda d, t, a, b: torch.ones_like(a, dtype=t),
    "new": lambda d, t, a, b: a.new_full((2,), 2),
    "cast": lambda d, t, a, b: a.to(t, copy=True),
    "type_as": lambda d, t, a, b: a.clone().type_as(b),
    "there and back": lambda d, t, a, b: a.cpu().clone().to(d),
    "row": lambda d, t, a, b: a[0],
    "transpose": lambda d, t, a, b: a.t(),
    "detach": lambda d, t, a, b: a.detach(),
    "view_as": lambda d, t, a, b: a.view_as(b),
    "add": lambda d, t, a, b: a + b,
    "multiply": lambda d, t, a, b: torch.mul(a, b),
    "divide": lambda d, t, a, b: a / (b.abs() + 1),
    "where": lambda d, t, a, b: torch.where(a > 1.1, a, b),
    "stack": lambda d, t, a, b: torch.stack([a, b]).sum(0),
    "sum": lambda d, t, a, b: a.sum(dtype=t if t is F64 else None),
    "number": lambda d, t, a, b: a * 0.5,
    "scalar": lambda d, t, a, b: a * torch.tensor(np.float64(0.75)),
    "scalar first": lambda d, t, a, b: torch.tensor(2, dtype=t) - a,
    "add_": lambda d, t, a, b: a.add_(b.clone()),
    "mul_ scalar": lambda d, t, a, b: a.mul_(torch.tensor(2, dtype=t)),
    "copy_": lambda d, t, a, b: a.copy_(b.clone()),
    "assign": lambda d, t, a, b: (a.__setitem__(0, b.sum()), a)[1],
    "data": lambda d, t, a, b: (a.data.add_(1), a)[1],
    "gradient": lambda d, t, a, b: torch.autograd.grad(a.sum(), b, retain_graph=True)[0].clone(),
    "backward": lambda d, t, a, b: ((a * b).sum().backward(retain_graph=True), a)[1],
    "hook": lambda d, t, a, b: hooked(a, b),
    "node hook": lambda d, t, a, b: node_hooked(a, b),
    "tied module": trained,
    "sparse gradient": looked_up,
    "alias": lambda d, t, a, b: a.data,
    "foreach": lambda d, t, a, b: torch._foreach_add([a, b], [b, b])[0],
    "foreach_mul_": lambda d, t, a, b: in_place(
        torch._foreach_mul_, a, [a.data, b.data, a.data], 2
    ),
    "foreach_add_": lambda d, t, a, b: in_place(
        torch._foreach_add_, a, [a.data, b.data], [b.detach().clone(), b.data]
    ),
    "foreach_copy_": lambda d, t, a, b: in_place(
        torch._foreach_copy_, a, [a.data], [b.detach().cpu().clone()]
    ),
    "subclass": lambda d, t, a, b: a.clone().as_subclass(Tagged),
    "phase": lambda d, t, a, b: torch.exp(0.125j * a.sum().clamp(-8, 8)).imag.clone(),
    "complex scalar": lambda d, t, a, b: (
        a / (1 + 1j) * torch.tensor(2j, dtype=torch.complex128)
    ).real.clone(),
    "as_tensor": lambda d, t, a, b: torch.as_tensor(
        a.as_subclass(torch.Tensor).to("cpu", F64, copy=True), dtype=t, device=d
    ),
}
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), DTYPES, SLOT, SLOT), min_size=4, max_size=14
)
quick = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])


def execute(program, device):
    """The tensors that a program makes, with their gradients, and which of its steps are valid."""
    tensors = [
        torch.tensor([[1.5, 0.25], [3.0, 2.0]], dtype=F64, device=device, requires_grad=True),
        torch.tensor([0.5, 2.0], device=device),
        torch.tensor([1.0, 0.75], dtype=F64, device=device),
    ]
    for index, (name, dtype, *slots) in enumerate(program):
        a, b = (tensors[-1 - slot % len(tensors)] for slot in slots)
        try:
            tensors.append(STEPS[name](device, dtype, a, b))
        except (RuntimeError, IndexError, TypeError):
            if device == "mps":
                raise
            return None, index
    return tensors + [t.grad for t in tensors if t.is_leaf and t.grad is not None], None


def valid_part(program):
    """The program without the steps that torch itself refuses on the CPU."""
    while (refused := execute(program, "cpu")[1]) is not None:
        program = program[:refused] + program[refused + 1 :]
    return program


def aliasing(tensors):
    pairs = itertools.combinations(tensors, 2)
    return [(a is b, a.untyped_storage() is b.untyped_storage()) for a, b in pairs]


@pytest.mark.slow
def test_the_cpu_is_unchanged_bit_for_bit():
    outcomes = []

    @quick
    @given(PROGRAMS)
    def without_the_shim(program):
        program = valid_part(program)
        outcomes.append((program, execute(program, "cpu")[0]))

    without_the_shim()
    mpsshim.enable()
    for mode, (program, expected) in itertools.product(("narrow", "exact"), outcomes):
        with mpsshim.float64(mode):
            actual = execute(program, "cpu")[0]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=str(program))
        assert aliasing(actual) == aliasing(expected), program
    assert len(outcomes) >= 100 and not mpsshim.report().events


@pytest.mark.slow
@pytest.mark.simulator  # a Mac rounds float32 otherwise, which shows in float64 results
@pytest.mark.parametrize("patch", ["", "heal", "verify", "cuda", "device_align"])
@pytest.mark.parametrize("mode", ["auto", "narrow", "exact", "auto, by default dtype"])
def test_mps_matches_the_cpu(mode, patch, monkeypatch, request):
    monkeypatch.setenv("MPSSHIM_FLOAT64", mode.partition(",")[0])
    mpsshim.enable()
    if patch:
        mpsshim.enable(patch)
    torch.set_default_dtype(F64 if "default" in mode else torch.float32)
    is_exact = mode not in ("auto", "narrow")

    @settings(quick, max_examples=400 if request.config.getoption("--exhaustive") else 30)
    @seed(f"{mode} {patch}")
    @given(PROGRAMS)
    def matches(program):
        program = valid_part(program)
        expected, actual = execute(program, "cpu")[0], execute(program, "mps")[0]
        assert aliasing(actual) == aliasing(expected)
        for got, wanted in zip(actual, expected, strict=True):
            dtype = torch.float32 if wanted.dtype is F64 and not is_exact else wanted.dtype
            assert (got.device.type, got.dtype) == ("mps", dtype)
            assert (got.requires_grad, repr(type(got))) == (
                wanted.requires_grad,
                repr(type(wanted)),
            )
            tolerance = 1e-12 if dtype is F64 else 1e-4
            pair = (t.detach().as_subclass(torch.Tensor) for t in (got.cpu(), wanted.to(dtype)))
            torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance)
        assert not [event.what for event in recorded() if event.kind == "finding"]

    matches()
