import pytest
import torch
import torch.nn.functional as F
from helpers import TORCH, counting, fails_without_patch, mps, needs, recorded, run, same

import mpsshim
from mpsshim.pytorch import kernels

LIBRARY = torch.library.Library("mpsshim_test", "FRAGMENT")


def data(device, *shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(1)).to(device)


def with_gradient(function, *shape):
    def case(device):
        leaf = data(device, *shape).requires_grad_()
        result = function(leaf)
        return result, torch.autograd.grad(result.square().sum(), leaf)[0]

    return case


def into(device, function):
    out = torch.empty(0, device=device)
    assert function(out) is out
    return out


CASES = {
    "forward and backward": with_gradient(torch.special.ndtri, 5),
    "several results": lambda d: tuple(torch.mode((data(d, 3, 9) * 3).long()).values),
    "out": lambda d: into(d, lambda out: torch.special.log_ndtr(data(d, 4), out=out)),
    "a number for a tensor": lambda d: torch.special.ndtri(
        torch.special.legendre_polynomial_p(data(d, 4), 1)
    ),
    "missing backward": with_gradient(lambda t: F.adaptive_max_pool3d(t, 2), 1, 3, 3, 3),
    "on the device": with_gradient(lambda t: F.pdist(t), 4, 3),
    "class indices": with_gradient(
        lambda t: F.multi_margin_loss(t, torch.tensor([0, 2], device=t.device)), 2, 3
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_missing_ops_give_the_cpus_values(name):
    with fails_without_patch(NotImplementedError, "not currently implemented"):
        CASES[name]("mps")
    mpsshim.enable("missing_ops")
    actual = CASES[name]("mps")
    same(actual, CASES[name]("cpu"))
    assert all(t.is_mps for t in torch.utils._pytree.tree_leaves(actual))
    assert {event.site.rpartition(":")[0] for event in recorded()} == {__file__}


def test_several_out_tensors():
    mpsshim.enable("missing_ops")
    out = (torch.empty(0, device="mps"), torch.empty(0, dtype=torch.int64, device="mps"))
    torch.mode(mps([2.0, 5.0, 2.0]), out=out)
    assert (out[0].tolist(), out[1].tolist()) == ([2], [2])


def test_no_op_is_left_missing():
    mpsshim.enable("missing_ops")
    on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    missing = [name for name in on_cpu if name.startswith("aten::") and kernels.is_missing(name)]
    assert len(missing) > 100 and all(map(kernels.is_ours, missing))


def test_in_place_ops_and_lists():
    def step(device):
        weights = [torch.nn.Parameter(data(device, 3)), torch.nn.Parameter(data(device, 2, 2))]
        sums = [torch.zeros_like(w) for w in weights]
        steps = [torch.ones((), device=device) for _ in weights]
        options = {"lr": 0.1, "lr_decay": 0.0, "weight_decay": 0.0, "eps": 1e-8, "maximize": False}
        with torch.no_grad():
            torch._fused_adagrad_(weights, [w * 2 for w in weights], sums, steps, **options)
        view = data(device, 2, 3).t()
        view.logit_().put_(torch.tensor([0, -1], device=device), data(device, 2))
        return weights, sums, view

    mpsshim.enable("missing_ops")
    same(step("mps"), step("cpu"))


def test_random_ops_follow_their_generator_and_keep_their_noise():
    mpsshim.enable("missing_ops")

    def draw(generator):
        return torch.binomial(
            mps(50.0).repeat(20), mps(0.5).repeat(20), generator=generator
        ).tolist()

    generator = torch.Generator("mps").manual_seed(1)
    first, second = draw(generator), draw(generator)
    assert first != second and first == draw(generator.manual_seed(1))
    leaf = mps(-1.0, -2.0).requires_grad_()
    result = F.rrelu(leaf, training=True)
    result.sum().backward()
    same(leaf.grad * leaf, result.cpu())


@pytest.mark.parametrize(
    ("fill", "median"), [("cauchy_", 0), ("log_normal_", 2.718), ("geometric_", 4)]
)
def test_random_fills_have_the_right_median(fill, median):
    mpsshim.enable("missing_ops")
    values = getattr(torch.empty(20_000, device="mps"), fill)(*[0.18] * (fill == "geometric_"))
    assert values.cpu().median().item() == pytest.approx(median, abs=0.15)


@pytest.mark.simulator
def test_transfers():
    mpsshim.enable("missing_ops")
    x, index = data("mps", 4, 4), mps(1, 5)
    with counting() as used:
        x.take(index), x.heaviside(x), F.pdist(x), F.adaptive_avg_pool3d(x[None, None], (1, 3, 3))
    assert used["transfers"] == 0
    with counting() as used:
        torch.special.ndtri(x)
    assert used["transfers"] == 2


def test_a_trip_in_backward_names_the_users_line():
    mpsshim.enable("missing_ops")
    quantize = torch._fake_quantize_learnable_per_tensor_affine  # no release has its backward
    with_gradient(lambda t: quantize(t, mps(0.1), mps(0.0), 0, 255), 3)("mps")
    (event,) = (e for e in recorded() if "backward" in e.what)
    assert event.kind == "cpu" and event.seconds > 0 and event.user_site.startswith(__file__)


def test_errors_are_torchs_own_and_strict_forbids_trips(monkeypatch):
    mpsshim.enable("missing_ops")
    with pytest.raises(IndexError, match="same number of elements"):
        mps(1.0, 2.0).put_(mps(0, 1), mps(1.0))
    monkeypatch.setenv("MPSSHIM_STRICT", "cpu")
    with pytest.raises(mpsshim.StrictError, match=r"special_ndtri at .*test_missing_ops"):
        torch.special.ndtri(mps(0.5))


UNSEEN = {
    "linalg_svd": with_gradient(lambda t: torch.linalg.svd(t).S, 3, 2),
    "embedding_renorm_": lambda d: F.embedding(
        torch.tensor([0, 2], device=d), data(d, 3, 4), max_norm=0.5
    ),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_what_torch_itself_sends_to_the_cpu_is_recorded(name, monkeypatch):
    if name == "linalg_svd" and TORCH >= 14:
        pytest.skip("it has a kernel")
    mpsshim.enable("missing_ops")
    same(UNSEEN[name]("mps"), UNSEEN[name]("cpu"))
    assert [(e.kind, e.what.split()[0]) for e in recorded()] == [("cpu", f"aten::{name}")]
    monkeypatch.setenv("MPSSHIM_STRICT", "cpu")
    with pytest.raises(mpsshim.StrictError, match=name):
        UNSEEN[name]("mps")


def test_an_op_registered_later_by_another_package():
    mpsshim.enable("missing_ops")
    LIBRARY.define("twice(Tensor x) -> Tensor")
    LIBRARY.impl("twice", lambda x: torch.from_numpy(x.numpy() * 2), "CPU")
    result = torch.ops.mpsshim_test.twice(mps(1.0))
    assert result.is_mps and result.item() == 2
    LIBRARY.impl("twice", lambda x: x + x + 100, "MPS")
    assert torch.ops.mpsshim_test.twice(mps(1.0)).item() == 102


@needs("torchvision")
@pytest.mark.simulator  # on a Mac torchvision has a Metal kernel for it
def test_torchvision():
    code = """
        import torch, torchvision
        def gradient(device):
            x = torch.arange(32.0).view(1, 2, 4, 4).to(device).requires_grad_()
            boxes = torch.tensor([[0, 0.0, 0.0, 2.0, 2.0]], device=device)
            torchvision.ops.roi_pool(x, boxes, 2).sum().backward()
            return x.grad.cpu()
        assert gradient("mps").equal(gradient("cpu"))
    """
    assert "torchvision::" in run(code, MPSSHIM=1, MPSSHIM_LOG="verbose").stderr


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("Sin", lambda d: data(d, 3).sin_()),
        ("aten::add.Tensor", lambda d: data(d, 3) + 2),
        ("torch.matmul, exp", with_gradient(lambda t: t @ t, 2, 2)),
        ("linear", with_gradient(lambda t: F.linear(t, t), 2, 2)),
        (
            "native_batch_norm",
            lambda d: (m := torch.nn.BatchNorm1d(2).to(d), m(data(d, 4, 2)))[0].running_mean,
        ),
    ],
)
def test_cpu_ops(name, case, monkeypatch):
    monkeypatch.setenv("MPSSHIM_CPU_OPS", name)
    monkeypatch.setenv("MPSSHIM_STRICT", "cpu")  # the user asked for these trips
    mpsshim.enable("missing_ops")
    same(case("mps"), case("cpu"))
    assert [event.kind for event in recorded()] == ["cpu"]


def test_a_wrong_name_gets_a_suggestion(monkeypatch):
    monkeypatch.setenv("MPSSHIM_CPU_OPS", "lgama,view")
    with pytest.warns(UserWarning) as caught:
        mpsshim.enable("missing_ops")
    assert "did you mean lgamma?" in str(caught[0].message) and "stays" in str(caught[1].message)
