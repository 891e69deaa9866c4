"""Products of 32,767 terms or more, which M1 and M2 chips get wrong, however they are spelt."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    TORCH,
    counting,
    enable_alone,
    fails_without_patch,
    has_torchscript,
    recorded,
    same,
)
from torch import nn

pytestmark = pytest.mark.skipif(TORCH < 7, reason="the fault was reported from torch 2.7 on")
LONG = 32767 if TORCH >= 14 else 40000  # from 2.14, only this size is wrong in a 2-D product
SIZES = {"rows": (LONG, 16, 17), "inner": (17, LONG, 16), "columns": (16, 17, LONG)}
PRODUCTS = {
    "mm": torch.mm,
    "operator": lambda a, b: a @ b,
    "keywords": lambda a, b: torch.mm(input=a, mat2=b),
    "linear": lambda a, b: F.linear(a[None], b.t(), b[0])[0],
    "addmm": lambda a, b: torch.addmm(b[0], a, b, beta=0.5, alpha=2),
    "addmm_": lambda a, b: a.new_ones(len(a), b.size(1)).addmm_(a, b),
    "bmm": lambda a, b: a[None].bmm(b[None]),
    "baddbmm": lambda a, b: torch.baddbmm(a.new_full((), torch.nan), a[None], b[None], beta=0),
    "addbmm": lambda a, b: torch.addbmm(b[0], a.expand(2, -1, -1), b.expand(2, -1, -1)),
    "broadcast": lambda a, b: torch.linalg.matmul(a.expand(2, 1, -1, -1), b.expand(2, -1, -1)),
    "einsum": lambda a, b: torch.einsum("ik,kj->ji", a, b),
    "einsum of three": lambda a, b: torch.einsum("ik,kj,j->ij", [a, b, b[0]]),
    "tensordot": lambda a, b: torch.tensordot(a, b, 1),
    "inner": lambda a, b: a.inner(b.t()),
    "multi_dot": lambda a, b: torch.linalg.multi_dot([a, b]),
}


def derivatives(function, device, *shapes):
    """The result and each gradient."""
    torch.manual_seed(0)
    leaves = [torch.rand(shape).to(device).requires_grad_() for shape in shapes]
    y = function(*leaves)
    found = (y, *torch.autograd.grad((y * torch.rand(y.shape).to(device)).sum(), leaves))
    return [t.detach().cpu() for t in found]


def assert_repaired(program):
    expected = program("cpu")
    with fails_without_patch(AssertionError):
        same(program("mps"), expected, rtol=1e-3)
    enable_alone("kernel_bugs")
    same(program("mps"), expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("long", SIZES)
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_result_and_both_gradients(name, long):
    rows, inner, columns = SIZES[long]
    assert_repaired(lambda d: derivatives(PRODUCTS[name], d, (rows, inner), (inner, columns)))


@pytest.mark.parametrize("product", [torch.matmul, lambda x, w: F.linear(x, w.t())])
def test_rows_that_are_long_only_once_the_batch_is_folded(product):
    assert_repaired(lambda d: derivatives(product, d, (7, LONG // 7, 16), (16, 16)))


def test_a_gram_matrix_and_a_covariance():
    rows = torch.randn(LONG, 25)
    grams = (
        lambda x: x.T @ x,
        lambda x: torch.mm(x.T, x, out=x.new_empty(0)),
        lambda x: torch.matmul(x.T, x, out=x.new_empty(0)),
        lambda x: LONG * x.T.cov(),
    )
    assert_repaired(lambda d: [gram(rows.to(d)) / LONG for gram in grams])


def test_second_derivatives():
    def penalty(x, weight):
        (slope,) = torch.autograd.grad(F.linear(x, weight).square().mean(), x, create_graph=True)
        return slope.square()

    assert_repaired(lambda d: derivatives(penalty, d, (16, 16), (LONG, 16)))


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_attention_over_many_keys(needs_gradient):
    def attend(q, keys):
        with torch.set_grad_enabled(needs_gradient):
            return F.scaled_dot_product_attention(q, keys, keys) + 0 * q

    def program(device):
        if needs_gradient:
            return derivatives(attend, device, (1, 1, 16, 16), (1, 1, LONG, 16))
        return attend(torch.ones(1, 1, 16, 16).to(device), torch.ones(1, 1, LONG, 16).to(device))

    assert_repaired(program)


@has_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript():
    def program(device):  # from its second call, a script would be optimized
        @torch.jit.script
        def product(a, b):
            return torch.einsum("ik,kj->ij", a, b) + a @ b + F.linear(a, b.t())

        shapes = [((16, 16), (16, LONG))] * 3 + [((16, LONG), (LONG, 16))]
        return [derivatives(product, device, *pair) for pair in shapes]

    assert_repaired(program)


@has_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["mm", "linear", "addmm", "einsum"])
def test_a_trace(name):
    def program(device):
        a, b = (torch.rand(shape).to(device) for shape in ((16, LONG), (LONG, 16)))
        traced = torch.jit.trace(PRODUCTS[name], (a, b), check_trace=False)
        return derivatives(traced, device, a.shape, b.shape)

    assert_repaired(program)


@pytest.mark.slow
def test_an_exported_layer_keeps_a_dynamic_batch():
    enable_alone("kernel_bugs")
    layer, batch = nn.Linear(16, 16).to("mps"), {0: torch.export.Dim("batch")}
    exported = torch.export.export(layer, (torch.ones(5, 3, 16).to("mps"),), dynamic_shapes=[batch])
    x = torch.rand(7, 3, 16).to("mps")
    same(exported.module()(x), layer(x).detach().cpu())


MAPPED = {
    "linear": lambda x, w: torch.vmap(lambda row: F.linear(row, w))(x),
    "mv": lambda x, w: torch.vmap(lambda row: w @ row)(x),
    "gradient": lambda x, w: torch.vmap(torch.func.grad(lambda row: (w @ row).square().sum()))(x),
    "cell": lambda x, w: torch.rnn_relu_cell(x, x, w, w),
}


@pytest.mark.parametrize("name", MAPPED)
def test_rows_that_no_wrapper_sees(name):
    assert_repaired(lambda d: derivatives(MAPPED[name], d, (LONG, 16), (16, 16)))


def test_a_small_alpha_keeps_a_half_sum_finite_and_a_zero_beta_keeps_its_gradient():
    enable_alone("kernel_bugs")
    a = torch.full((16, LONG), 4.0, dtype=torch.float16, device="mps")
    addend = a.new_ones(16).requires_grad_()
    mean = torch.addmm(addend, a, a.t(), beta=0, alpha=1 / LONG)
    mean.sum().backward()
    same([mean, addend.grad], [torch.full((16, 16), 16.0), torch.zeros(16)], rtol=2e-3)
    assert mean.dtype is torch.float16


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_language_model_with_a_large_vocabulary_learns_the_cpus_weights(seed):
    torch.manual_seed(seed)
    start, words = (
        nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, LONG)),
        torch.randint(64, (2, 32)),
    )

    def trained(device):
        model, (inputs, targets) = copy.deepcopy(start).to(device), words.to(device)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for _ in range(5):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        return [p.detach() for p in model.parameters()]

    assert_repaired(trained)


def test_autocast_keeps_its_dtype():
    enable_alone("kernel_bugs")
    a = torch.full((16, LONG), 0.125, device="mps")
    with torch.autocast("mps"):
        results = a @ a.t(), F.linear(a, a, a[:, 0]), torch.addmm(a[:, 0], a, a.t())
    assert {t.dtype for t in results} == {torch.float16}
    same([t[0, 0] for t in results], [torch.tensor(LONG / 64)] * 3, rtol=2e-3)


def test_a_mistake_gets_torchs_error():
    enable_alone("kernel_bugs")
    a = torch.ones(16, LONG, device="mps")
    for product in (torch.mm, torch.matmul, lambda a, b: F.linear(a, b.t())):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            product(a, a)
    with pytest.raises(RuntimeError):
        a.new_ones(16).addmm_(a, a.t())
    with pytest.raises(RuntimeError):
        torch.mm(a, a.t(), out=a.new_empty(0, dtype=torch.float16))
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        torch.matmul(a.clone().requires_grad_(), a.t(), out=a.new_empty(0))


@pytest.mark.simulator
def test_what_cannot_meet_the_fault_is_left_whole():
    thin, x, weight = (
        torch.ones(shape, device="mps") for shape in ((15, LONG), (16, 16), (LONG, 16))
    )

    def work():
        with counting() as used, torch.no_grad():
            thin @ thin.t(), F.linear(x, weight.requires_grad_()), torch.einsum("ij,kj", x, weight)
        return used

    bare = work()
    enable_alone("kernel_bugs")
    assert work() == bare and not recorded()


@pytest.mark.skipif(TORCH < 9, reason="torch cannot name the chip")
@pytest.mark.parametrize(
    ("chip", "is_split"),
    [
        ("Apple M1", True),
        ("Apple M2 Max", True),
        ("Apple Paravirtual device", True),
        ("Apple M3 Pro", False),
        ("Apple M10", False),
    ],
)
def test_only_a_chip_that_is_known_to_be_sound_goes_without(chip, is_split, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: chip)
    enable_alone("kernel_bugs")
    a = torch.ones(16, LONG, device="mps")
    a @ a.t(), F.linear(a, a)
    assert bool(recorded()) == is_split
