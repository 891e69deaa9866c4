"""Wherever the shim computes on a copy, it sees every write to the original, counted or not."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import TORCH, counting, f64, fuses_optimizers, has_torchscript, mps, same
from torch import nn

import mpsshim

pytestmark = [pytest.mark.usefixtures("exact"), pytest.mark.filterwarnings("ignore::UserWarning")]


def like(t, *values):
    return torch.tensor(values, device=t.device)


def through(alias_of):
    """The alias is taken before the first read."""

    def prepare(t):
        alias = alias_of(t)
        return lambda: alias.add_(1)

    return prepare


def update_statistics(t, norm=F.batch_norm):
    norm(like(t, [2.0], [2.0]), t, like(t, 1.0), None, None, True, 1.0, 1e-5)


def aten_batch_norm(x, mean, variance, weight, bias, *options):
    torch.ops.aten.native_batch_norm(x, weight, bias, mean, variance, *options)


# Each is given a tensor that holds 1, and returns what makes that 2.
WRITES = {
    "in place": lambda t: lambda: t.add_(1),
    "a view": through(lambda t: t[:]),
    "detach": through(torch.Tensor.detach),
    "old data": through(lambda t: t.data),
    "data of a view": lambda t: lambda: t[:].data.add_(1),
    "set_": through(lambda t: t.new_empty(0).set_(t)),
    "a shallow copy": through(copy.copy),
    "unsafe_chunk": through(lambda t: t.unsafe_chunk(1)[0]),
    "a parameter": through(lambda t: nn.Parameter(t, requires_grad=False)),
    "its storage": lambda t: lambda: t.untyped_storage().copy_(like(t, 2.0).untyped_storage()),
    "foreach": lambda t: lambda: torch._foreach_add_([t], 1),
    "statistics": lambda t: lambda: update_statistics(t),
    "statistics, by an op": lambda t: lambda: update_statistics(t, aten_batch_norm),
}
if TORCH >= 9:  # older releases have no DLPack on MPS
    WRITES["DLPack"] = through(torch.from_dlpack)


def beside_float64(t):
    return lambda: (f64(0).to("mps") + t).item()


def as_sparse_values(t):
    sparse = torch.sparse_csr_tensor(mps(0, 1), mps(0), t, (1, 1))
    return lambda: sparse.to_dense().item()


def left_on_the_cpu(t):
    mpsshim.enable("device_align")
    return lambda: (mps(0.0) + t).item()


@pytest.mark.slow
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    ("reader", "device"),
    [(beside_float64, "mps"), (as_sparse_values, "mps"), (left_on_the_cpu, "cpu")],
)
def test_every_write_is_seen(reader, device, write):
    t = torch.ones(1, device=device)
    change, read = WRITES[write](t), reader(t)
    assert read() == read() == 1
    change()
    assert read() == 2


@pytest.mark.parametrize(
    "replace", [lambda t: setattr(t, "data", t + 1), lambda t: torch.utils.swap_tensors(t, t + 1)]
)
def test_new_memory_is_seen(replace):
    read = beside_float64(t := mps(1.0))
    assert read() == 1
    replace(t)
    assert read() == 2


def test_a_write_through_numpy_is_seen():
    t = torch.ones(1)
    array, read = t.numpy(), left_on_the_cpu(t)

    @mpsshim.float64_on_cpu
    def before_and_after():
        first = t.item()
        array[0] += 1
        return first, t.item()

    assert read() == 1 and before_and_after() == (1, 2) and read() == 2


@has_torchscript
def test_a_scripted_batch_norms_statistics():
    norm = torch.jit.script(nn.BatchNorm1d(2).to("mps"))
    for _ in range(3):
        norm(torch.randn(8, 2).to("mps") + 3)
        assert norm.running_mean.double().tolist() == norm.running_mean.tolist()


@has_torchscript
def test_float64_on_cpu_sees_what_a_script_writes_and_passes_it_on():
    @torch.jit.script
    def update(mean, x):
        torch.batch_norm(x, None, None, mean, torch.ones_like(mean), True, 1.0, 1e-5, False)

    in_closure, argument, x = mps(1.0), mps(1.0), mps([2.0], [2.0])

    @mpsshim.float64_on_cpu
    def program(argument, wide_x):
        first = in_closure.item()
        update(in_closure, x)
        update(argument, wide_x)
        return first, in_closure.item()

    assert program(argument, x) == (1, 2) and argument.item() == 2


@pytest.mark.slow
@pytest.mark.parametrize("patches", [(), ("heal",)])
@pytest.mark.parametrize("form", ["foreach", pytest.param("fused", marks=fuses_optimizers)])
def test_an_optimizers_steps_are_seen(form, patches):
    mpsshim.enable(*patches)
    model = nn.Linear(2, 1).to("mps")
    optimizer = torch.optim.SGD(model.parameters(), lr=1, **{form: True})
    for _ in range(3):
        model(mps(1.0, 1.0)).backward()
        optimizer.step()
        with torch.no_grad():
            assert model.weight.double().tolist() == model.weight.tolist()


def test_an_optimizers_write_to_a_sparse_tensor_reaches_its_values():
    def program(device):
        values = torch.ones(2, device=device)
        weight = nn.Parameter(
            torch.sparse_csr_tensor([0, 2], [0, 1], values, device=device).values()
        )
        weight.grad = torch.ones(2, device=device)
        torch.optim.SGD([weight], lr=0.25).step()
        return values.tolist()

    assert program("mps") == program("cpu") == [0.75, 0.75]


def test_deleted_models_are_freed():
    weights = []
    for _ in range(5):  # with no backward pass, and without `no_grad`
        model = nn.Linear(4, 4).to("mps")
        model.weight.double().norm().item()
        weights.append(weakref.ref(model.weight))
    del model
    gc.collect()
    assert not [weight for weight in weights if weight() is not None]


@pytest.mark.parametrize("is_leaf", [True, False])
def test_gradients_through_several_downloads_of_one_tensor(is_leaf):
    def program(device):
        leaf, wide = torch.tensor([1.0, 2.0], device=device).requires_grad_(), f64(3, 4).to(device)
        x = leaf if is_leaf else leaf.sin()
        loss = (x * wide + (wide / x).exp() + x.double() * x).sum()
        (first,) = torch.autograd.grad(loss, leaf, create_graph=True)
        (loss + first.square().sum()).backward()
        return first.detach(), leaf.grad

    same(program("mps"), program("cpu"))


@pytest.mark.simulator
def test_one_call_downloads_an_operand_once():
    x, operand = f64(0).to("mps"), mps(1.0)
    with counting() as used:
        assert torch.addcmul(x, operand, operand).item() == 1
    assert used["transfers"] == 1
