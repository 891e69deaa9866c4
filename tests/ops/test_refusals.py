"""The general repair, on an op whose MPS kernel is planted to refuse in each awkward way."""

import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from helpers import REFUSED, counting, mps, recorded, same

import mpsshim
from mpsshim.ops import refusals
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import kernels


@pytest.fixture
def plant():
    """Puts a faulty kernel under the repair. It is called as `fault(native, *args, **kwargs)`."""
    edits = Edits("kernel_limits")
    facts.MPS_IS_USED.establish()  # a kernel waits for that

    def install(name, fault):
        def kernel(op, native, *args, **kwargs):
            return fault(native, *args, **kwargs)

        kernels.intercept(edits, f"aten::{name}", kernel, rank=-1)
        refusals.intercept(edits, f"aten::{name}")

    yield install
    edits.undo()


def kinds():
    return [event.kind for event in recorded()]


def matrix(device="mps"):
    return torch.arange(1.0, 7.0).view(2, 3).to(device)


@pytest.mark.parametrize("view", [torch.t, lambda t: t[1:]], ids=["transposed", "offset"])
def test_contiguous_copies_come_before_the_cpu(plant, view, monkeypatch):
    def needs_plain(native, x, *rest):
        if not x.is_contiguous() or x.storage_offset():
            raise RuntimeError("a message that no table knows")
        return native(x, *rest)

    monkeypatch.setenv("MPSSHIM_STRICT", "cpu")
    plant("renorm_", needs_plain)
    actual, expected = matrix(), matrix("cpu")
    target = view(actual)
    assert target.renorm_(2, 0, 1) is target
    view(expected).renorm_(2, 0, 1)
    same(actual, expected)
    assert kinds() == ["workaround"]


@pytest.mark.parametrize("layout", [lambda t: t, torch.t], ids=["plain", "transposed"])
def test_an_in_place_op_that_wrote_before_it_raised_is_applied_once(plant, layout):
    def writes_first(native, *args, **kwargs):
        native(*args, **kwargs)
        raise RuntimeError("too late")

    def add(device):
        x = layout(matrix(device))
        return x.scatter_reduce_(0, torch.zeros_like(x).long(), torch.ones_like(x), "sum")

    plant("scatter_reduce_.two", writes_first)
    same(add("mps"), add("cpu"))
    assert kinds() == ["cpu"]


@pytest.mark.parametrize("alias", [lambda t: t, torch.Tensor.detach], ids=["itself", "a view"])
def test_an_out_that_is_an_input_is_restored(plant, alias):
    def scribbles(native, *args, out, **kwargs):
        out.fill_(torch.nan)
        raise RuntimeError("too late")

    plant("addr.out", scribbles)
    x, u, v = matrix(), mps(1.0, 2.0), mps(1.0, 0.0, 3.0)
    torch.addr(x, u, v, out=alias(x))
    same(x, matrix("cpu").addr(u.cpu(), v.cpu()))


FAILURES = [
    RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB, max allowed: 9.07 GiB)"),
    torch.cuda.OutOfMemoryError("full"),
    *([torch.AcceleratorError("index 9")] if hasattr(torch, "AcceleratorError") else []),
]


@pytest.mark.parametrize("attempt", [0, 1])
@pytest.mark.parametrize("error", FAILURES, ids=lambda error: type(error).__name__)
def test_a_failure_of_the_device_is_never_swallowed(plant, error, attempt):
    errors = [RuntimeError("refused")] * attempt + [error]

    def fails(native, *args):
        raise errors.pop(0)

    plant("renorm", fails)
    with pytest.raises(type(error), match=str(error)[:4]):
        matrix().t().renorm(2, 0, 1)
    assert not errors and not recorded()


MISTAKES = {
    "not positive-definite": lambda d: torch.linalg.cholesky_ex(
        -torch.eye(2, device=d), check_errors=True
    ),
    "singular": lambda d: torch.linalg.inv_ex(
        torch.zeros(2, 2, dtype=torch.complex64, device=d), check_errors=True
    ),
    "shapes in a kernel": lambda d: torch.conv1d(matrix(d)[None], matrix(d).t()[None]),
    "shapes in a wrapper": lambda d: torch.nn.functional.linear(
        matrix(d).long(), matrix(d).t().long()
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("strict", ["", "cpu"])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_the_cpus_error_and_no_event(name, strict, monkeypatch):
    monkeypatch.setenv("MPSSHIM_STRICT", strict)
    mpsshim.enable("kernel_limits")
    with pytest.raises(RuntimeError) as expected:
        MISTAKES[name]("cpu")
    with pytest.raises(RuntimeError) as actual:
        MISTAKES[name]("mps")
    assert (actual.type, str(actual.value)) == (expected.type, str(expected.value))
    assert not recorded()


def test_mixed_devices_stay_refused():
    mpsshim.enable("kernel_limits")
    with pytest.raises(REFUSED):
        torch.conv1d(matrix()[None].long(), matrix("cpu")[None].long())
    with pytest.raises(REFUSED):
        torch.nn.functional.linear(matrix().long(), matrix("cpu").long())
    assert not recorded()


def test_strict_forbids_the_cpu_and_leaves_the_target_alone(plant, monkeypatch):
    def scribbles(native, x, *rest):
        x.zero_()
        raise RuntimeError("too late")

    monkeypatch.setenv("MPSSHIM_STRICT", "cpu")
    plant("renorm_", scribbles)
    x = matrix()
    with pytest.raises(mpsshim.StrictError, match=r"renorm_ at .*test_refusals"):
        x.renorm_(2, 0, 1)
    same(x, matrix("cpu"))


WAITING_KERNELS = {
    "inv": ("linalg_inv_ex.inverse", lambda a: torch.linalg.inv(a, out=a.new_empty(0))),
    "solve": ("_linalg_solve_ex", lambda a: torch.linalg.solve(a, a)),
    "qr": ("linalg_qr", torch.linalg.qr),
    "cholesky_inverse": ("cholesky_inverse", torch.cholesky_inverse),
    "batch_norm": ("native_batch_norm", lambda a: F.batch_norm(a, None, None, training=True)),
    "pad": ("constant_pad_nd", lambda a: F.pad(a, (1, 1))),
}


@pytest.mark.simulator
@pytest.mark.slow
@pytest.mark.parametrize("name", WAITING_KERNELS)
def test_a_native_kernel_runs_without_the_gil(name, plant):
    """With no switching by time, another thread runs only during a call that frees the GIL."""
    overload, call = WAITING_KERNELS[name]
    if any(map(kernels.is_missing, kernels.overloads(f"aten::{overload.partition('.')[0]}"))):
        pytest.skip("MPS has no kernel for it")
    a, ticks, is_over, freed = (torch.randn(300, 300) + 30 * torch.eye(300)).to("mps"), [], [], []

    def tick():
        while not is_over:
            ticks.append(time.sleep(1e-5))

    def watched(native, *args, **kwargs):
        before, result = len(ticks), native(*args, **kwargs)
        freed.append(len(ticks) > before)
        return result

    plant(overload, watched)
    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(1000)
    thread.start()
    try:
        assert any((call(a), freed[-1])[1] for _ in range(2000))
    finally:
        is_over.append(sys.setswitchinterval(interval))
        thread.join()


def test_a_refused_backward_does_not_give_the_cpu_what_mps_saved(plant):
    """MPS saves batch norm's variance, where the CPU expects its inverse square root."""

    def refuses(native, *args):
        raise RuntimeError("refused")

    x, grad, weight = torch.randn(4, 3), torch.randn(4, 3), torch.rand(3)
    mean, variance, backward = x.mean(0), x.var(0, False), torch.ops.aten.native_batch_norm_backward
    options = (True, 0.0, [True] * 3)
    expected = backward(grad, x, weight, None, None, mean, variance.rsqrt(), *options)
    plant("native_batch_norm_backward", refuses)
    grad, x, weight, mean, variance = (t.to("mps") for t in (grad, x, weight, mean, variance))
    same(backward(grad, x, weight, None, None, mean, variance, *options), expected)


@pytest.mark.simulator
def test_a_float32_step_gains_no_kernel_and_no_wait():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, activation=torch.nn.SiLU()).to("mps")
    x = torch.randn(3, 2, 8, device="mps")

    def step():
        layer.zero_grad()
        with counting() as used:
            (layer(x).var(-1) ** 2).sum().backward()
        return used

    bare = step()
    mpsshim.enable("kernel_limits")
    assert step() == bare and not recorded()
    hot = ("linear", "addmm", "mm", "pow.Tensor_Scalar", "silu", "var.correction")
    assert not [name for name in hot if kernels.is_ours(f"aten::{name}")]
