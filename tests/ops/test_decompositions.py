"""Decompositions against the CPU's kernels, at the edges that OpInfo's samples do not reach."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import TORCH, counting, recorded, same

import mpsshim

INF, NAN = math.inf, math.nan
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def patched(fresh_start):
    mpsshim.enable("missing_ops")


def check(function, *inputs, on_device=True, **tolerances):
    """Values, dtypes and gradients are the CPU's. Before 2.13 an ingredient may be missing too,
    and later releases have kernels for some of what needs the CPU."""

    def evaluate(device):
        moved = [t.detach().to(device).requires_grad_(t.requires_grad) for t in inputs]
        results = torch.utils._pytree.tree_leaves(function(*moved))
        if leaves := [t for t in moved if t.requires_grad]:
            seed = torch.arange(results[0].numel()).cos().view(results[0].shape).to(results[0])
            results += torch.autograd.grad(results[0], leaves, seed)
        return results

    actual, expected = evaluate("mps"), evaluate("cpu")
    assert [(t.dtype, t.is_mps) for t in actual] == [(t.dtype, True) for t in expected]
    same(actual, [t.detach() for t in expected], equal_nan=True, **tolerances)
    if TORCH == 13 or (TORCH > 13 and on_device):
        assert on_device == all(event.kind != "cpu" for event in recorded())


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def with_ties(*shape):
    x = torch.randint(-2, 3, shape).float()
    for value, step in ((NAN, 23), (-INF, 7), (INF, 31)):
        x.view(-1)[step::step] = value
    return x.requires_grad_()


def test_log_ndtr_in_both_tails():
    x = torch.cat([torch.linspace(-40, 12.5, 999), torch.tensor([-1e15, -INF, 50, INF, NAN, 0])])
    check(torch.special.log_ndtr, x, rtol=3e-5, atol=0)
    check(torch.special.log_ndtr, torch.arange(-3, 4))
    check(torch.special.log_ndtr, leaf(9))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_frexp_is_exact(dtype):
    bits = torch.randint(-(2**31), 2**31, (2000,), dtype=torch.int32)
    edges = torch.tensor([0.0, -0.0, 1, INF, -INF, NAN, 1e-45, -3e-39, 6e-8])
    x = torch.cat([bits.view(dtype), edges.to(dtype)])
    check(torch.frexp, x, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["legendre_polynomial_p", "laguerre_polynomial_l"])
def test_polynomials(name):
    function, x = getattr(torch.special, name), torch.linspace(-1.5, 1.5, 13)
    check(function, x, torch.tensor([-2, -0.5, 0, 1, 2.7, 9]).unsqueeze(1), rtol=1e-6, atol=1e-6)
    check(lambda t: function(t, 3), x)
    check(lambda n: function(0.3, n), torch.arange(4))
    check(lambda t: function(t / 2, 200), x, on_device=False)


@pytest.mark.parametrize(
    "arguments",
    [(0, 3, 4), (-30, 30, 77), (2, 5, 1), (2, 5, 0), (300, -300, 9, 1.1), (0, 9, 10, 2)],
)
def test_logspace(arguments):
    check(
        lambda t: torch.logspace(*arguments, device=t.device), leaf(1).detach(), rtol=1e-5, atol=0
    )


def test_logspace_of_integers_is_left_to_the_cpu():
    assert torch.logspace(0, 3, 4, dtype=torch.int64, device="mps").tolist() == [1, 10, 100, 1000]


def test_matrix_exp_is_as_accurate_as_the_kernel():
    scales = torch.tensor([0, 1e-6, 0.1, 0.5, 3, 10]).view(-1, 1, 1, 1)
    a = torch.randn(6, 20, 5, 5) * scales
    exact = a.double().matrix_exp()

    def error(result):
        return ((result.cpu() - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3))).mean(1)

    assert (error(a.to("mps").matrix_exp()) <= 2 * error(a.matrix_exp()) + 1e-7).all()
    check(torch.matrix_exp, leaf(2, 4, 4))
    check(torch.matrix_exp, torch.randn(3, 3, dtype=torch.complex64))
    check(torch.matrix_exp, torch.tensor([[[1, NAN], [0, 1]], [[1, 2], [0, 1]]]), on_device=False)


@pytest.mark.skipif(TORCH < 5, reason="there is no autocast on MPS")
def test_autocast_does_not_reach_inside():
    a = torch.randn(4, 4)
    with torch.autocast("mps", torch.float16):
        same(a.to("mps").matrix_exp(), a.matrix_exp())


@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize("transpose", [True, False])
def test_ormqr(left, transpose):
    for columns in (3, 5, 7):  # a square matrix has a reflector with a factor of zero
        a, tau = torch.geqrf(torch.randn(2, 5, columns))
        other = leaf(2, 5, 4) if left else leaf(2, 4, 5)
        check(lambda *t: torch.ormqr(*t, left, transpose), a, tau, other)


@pytest.mark.parametrize("size", [(2, 3, 4), (7, 1, 9), (None, 2, 2)])
def test_adaptive_max_pooling_chooses_the_cpus_element(size):
    check(lambda t: F.adaptive_max_pool3d(t, size, True), with_ties(2, 2, 5, 7, 6))
    check(lambda t: F.adaptive_max_pool3d(t.transpose(1, 3), size, True), leaf(2, 5, 7, 6))


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("sizes", [(7, 4), (1, 9), (5, 3, 8)])
def test_fractional_max_pooling(batch, sizes):
    dims = len(sizes)
    pool = F.fractional_max_pool2d if dims == 2 else F.fractional_max_pool3d
    check(
        lambda t, u: pool(t, (2, 3, 2)[:dims], sizes, return_indices=True, _random_samples=u),
        with_ties(*batch, 3, *(13, 11, 12)[:dims]),
        torch.rand(*batch or [1], 3, dims),
    )


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "options",
    [{"size": (3, 17)}, {"size": (9, 1), "align_corners": True}, {"scale_factor": (0.6, 1.7)}],
)
def test_antialiased_resizing_backward(mode, options):
    check(lambda t: F.interpolate(t, mode=mode, antialias=True, **options), leaf(2, 2, 9, 11))


def test_antialiased_resizing_backward_where_a_scale_leaves_a_side_as_it_is():
    options = {"scale_factor": (1.1, 2), "mode": "bilinear", "antialias": True}
    check(lambda t: F.interpolate(t, **options), leaf(1, 2, 4, 5), on_device=False)


def test_a_nan_gradient_stays_in_its_window():
    grad = torch.ones(1, 1, 4, 4)
    grad[..., 0, 0] = NAN
    check(lambda g: aten._upsample_bilinear2d_aa_backward(g, [4, 4], [1, 1, 8, 8], False), grad)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_multilabel_margin_loss(reduction):
    target = torch.tensor([[3, 0, -1, 1], [2, 2, 1, -1], [-1, 0, 0, 0], [0, 1, 2, 3]])
    on_the_margin = torch.tensor([1.0, 0, 0.5, 2], requires_grad=True)
    for inputs in ((leaf(4, 4), target), (on_the_margin, target[0])):
        check(lambda *t: F.multilabel_margin_loss(*t, reduction=reduction), *inputs)


def test_rrelu():
    x = torch.tensor([-1.0, 2.0, NAN], device="mps").repeat(2000, 1)
    for result in (F.rrelu(x, 0.1, 0.3, training=True), F.rrelu_(x.clone(), 0.1, 0.3, True)):
        slopes, kept, nans = result.cpu().t()
        assert -0.3 <= slopes.min() < -0.29 and -0.11 < slopes.max() <= -0.1
        assert (kept == 2).all() and nans.isnan().all()
    check(F.rrelu, leaf(9))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool])
def test_mode(dtype):
    x = torch.randint(0, 4, (6, 12, 3)).to(dtype).requires_grad_(dtype is torch.float32)
    for dim, keepdim in ((0, False), (1, True), (-1, False)):
        check(lambda t, dim=dim, keepdim=keepdim: t.mode(dim, keepdim), x)
    check(torch.mode, x[0, 0, 0].detach())
    check(torch.mode, x.detach().flatten(), on_device=False)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("initial", [None, 1])
def test_segment_reduce(reduce, initial):
    def by(name, axis):
        return lambda t, bounds: torch.segment_reduce(
            t, reduce, axis=axis, initial=initial, **{name: bounds}
        )

    check(by("lengths", 0), with_ties(9, 4), torch.tensor([2, 0, 4, 3]))
    check(by("offsets", 1), with_ties(2, 9, 2), torch.tensor([[0, 3, 3, 9], [1, 2, 6, 8]]).int())


def ones(device, *shape):
    return torch.ones(shape, device=device)


MISTAKES = {
    "frexp of integers": lambda d: ones(d, 2).long().frexp(),
    "log_ndtr in half": lambda d: torch.special.log_ndtr(ones(d, 2).half()),
    "matrix_exp of a rectangle": lambda d: ones(d, 2, 3).matrix_exp(),
    "negative steps": lambda d: torch.logspace(0, 1, -1, device=d),
    "mode of nothing": lambda d: ones(d, 2, 0).mode(),
    "mode of no such dim": lambda d: ones(d, 2).mode(1),
    "ormqr shapes": lambda d: torch.ormqr(ones(d, 3, 2), ones(d, 2), ones(d, 4, 2)),
    "segments too short": lambda d: torch.segment_reduce(
        ones(d, 5), "sum", lengths=ones(d, 2).long()
    ),
    "pool too large": lambda d: F.fractional_max_pool3d(ones(d, 1, 1, 3, 3, 3), 2, 2),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_the_cpus_error(name):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        MISTAKES[name]("cpu")
    with pytest.raises(expected.type) as actual:
        MISTAKES[name]("mps")
    assert str(actual.value) == str(expected.value)


@pytest.mark.simulator
@pytest.mark.skipif(TORCH < 13, reason="an ingredient is missing too")
def test_nothing_is_read_back_from_the_device():
    x = leaf(1, 2, 6, 6, 6).to("mps")
    with counting() as used:
        results = [
            F.adaptive_max_pool3d(x, 4),
            F.fractional_max_pool3d(x, 2, 3),
            F.interpolate(x[0], 4, mode="bilinear", antialias=True),
            F.rrelu(x, training=True),
            torch.special.log_ndtr(x),
            torch.special.legendre_polynomial_p(x.detach(), 3),
            torch.logspace(0, 1, 5, device="mps"),
            x.frexp().mantissa,
            x.mode().values,
        ]
        torch.autograd.grad(sum(result.sum() for result in results), x)
    assert used["transfers"] == used["waits"] == 0


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_multi_margin_loss_on_the_margin_and_with_nan(p, reduction):
    def loss(x, target, weight=None):
        return F.multi_margin_loss(x, target, p, weight=weight, reduction=reduction)

    scores = torch.tensor([[1, 0, 0.5], [NAN, 1, 3], [0.2, 0.1, 0.3]], requires_grad=True)
    check(loss, scores, torch.tensor([0, 1, 2]), torch.rand(3))
    check(loss, leaf(3), torch.tensor(1))
    check(loss, leaf(3), torch.tensor([1]))


def test_no_overflow_on_the_way_to_a_result():
    check(lambda x: x.round(decimals=3), torch.tensor([1000, 3.14159, 60000]).half())
    same(torch.logspace(0, 3e38, 3, base=1.1, device="mps"), torch.tensor([1, INF, INF]))
