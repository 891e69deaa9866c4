import copy
import weakref

import numpy as np
import pytest
import torch
from helpers import f64, mps, recorded, same

import mpsshim


def kernel_logdet(x):
    """The matrix is positive definite in float64 and singular in float32."""
    gram = torch.exp(-((x[:, None] - x) ** 2)) + 1e-9 * torch.eye(len(x), device=x.device)
    return torch.linalg.cholesky(gram).diagonal().log().sum()


def test_a_cholesky_that_float32_cannot_do(monkeypatch):
    monkeypatch.setenv("MPSSHIM_STRICT", "1")  # the user asked for this trip
    points = torch.linspace(0, 1, 12)
    with pytest.raises(torch.linalg.LinAlgError):
        kernel_logdet(points)
    wide, leaf = points.double().requires_grad_(), points.to("mps").requires_grad_()
    expected, actual = kernel_logdet(wide), mpsshim.float64_on_cpu(kernel_logdet)(leaf)
    expected.backward()
    actual.backward()
    assert actual.is_mps and leaf.grad.is_mps
    same((actual, leaf.grad), (expected, wide.grad), atol=1e-3)
    assert [(event.kind, event.patch) for event in recorded()] == [("cpu", "float64_on_cpu")]


def test_methods_closures_and_containers():
    offset = mps(1.0, 1.0)

    class Model(torch.nn.Linear):
        @mpsshim.float64_on_cpu
        def forward(self, batch, *, label):
            y = super().forward(batch["x"][0]) + offset + torch.tensor(0.1, device="mps")
            return {"y": y, "seen": (y.dtype, y.device.type, label), "index": y.argmax()}

    model = Model(2, 2).to("mps")
    result = model({"x": [mps(1.0, 2.0)]}, label="kept")
    assert result["seen"] == (torch.float64, "cpu", "kept") and result["index"].is_mps
    result["y"].sum().backward()
    same(model.weight.grad, torch.tensor([[1.0, 2.0]] * 2))


def test_writes_reach_the_caller():
    target = mps(1.0, 2.0)
    mpsshim.float64_on_cpu(lambda t: t.mul_(2))(target)
    assert target.tolist() == [2, 4]


def test_a_whole_fit():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))
    reference, x = copy.deepcopy(model), torch.randn(4, 2)

    def fit(model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model[1].bias.data.zero_()
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        model.requires_grad_(False)

    fit(reference, x)
    mpsshim.float64_on_cpu(fit)(model.to("mps"), x.to("mps"))
    same(model.state_dict(), reference.state_dict())
    assert all(p.is_mps and not p.requires_grad for p in model.parameters())


def test_overlapping_views():
    base = mps(1.0, 1.0, 1.0)
    mpsshim.float64_on_cpu(lambda a, b: (a.add_(1), b.mul_(3)))(base[:2], base[1:])
    assert base.tolist() == [2, 6, 3]


def test_what_it_creates_is_float64():
    @mpsshim.float64_on_cpu
    def thirds():
        x = torch.arange(3, device="mps") / 3
        noise = torch.randn(3, generator=torch.Generator("mps"), device="mps")
        return x[1].item(), x @ (x > 0.5).float() + noise @ torch.zeros(3)

    third, product = thirds()
    assert third == 1 / 3 and product.is_mps and product.item() == pytest.approx(2 / 3)


def test_cpu_inputs_get_their_own_precision_back():
    tiny = mpsshim.float64_on_cpu(lambda t: (t + 1e-10) - t)
    assert tiny(f64(1)).dtype is torch.float64
    torch.testing.assert_close(tiny(torch.ones(1)), torch.tensor([1e-10]), rtol=1e-4, atol=0)


def test_errors():
    with pytest.raises(TypeError, match="decorates a function"):
        mpsshim.float64_on_cpu(3)
    with pytest.raises(KeyError, match="mine"):
        mpsshim.float64_on_cpu(lambda t: {}["mine"])(mps(1.0))
    assert torch.ones(1).dtype is torch.float32


def test_lists_and_dicts_are_the_callers_own():
    history, state = [mps(1.0)], {"x": mps(1.0), "calls": 0}

    @mpsshim.float64_on_cpu
    def step(history, state):
        history.append((state["x"] + 1e-10 - history[0]).item())
        state["calls"] += 1
        state["x"].add_(1)

    step(history, state)
    assert history[1] == pytest.approx(1e-10) and (state["calls"], state["x"].item()) == (1, 2)


WRITES = {
    "data": lambda t: t.data.mul_(2),
    "a view of data": lambda t: t.data[:].mul_(2),
    "detach": lambda t: t.detach().view(-1).mul_(2),
    "out": lambda t: torch.add(t, t, out=t),
    "foreach": lambda t: torch._foreach_mul_([t], 2),
    "assignment": lambda t: t.__setitem__(..., t * 2),
    "inplace": lambda t: torch.nn.functional.threshold(t, 5, 2, inplace=True),
}


@pytest.mark.parametrize("way", WRITES)
@pytest.mark.parametrize("from_closure", [False, True])
def test_every_way_to_write(way, from_closure):
    target = mps(1.0, 1.0)
    if from_closure:
        mpsshim.float64_on_cpu(lambda: WRITES[way](target))()
    else:
        mpsshim.float64_on_cpu(WRITES[way])(target)
    assert target.tolist() == [2, 2]


def test_old_batches_are_freed():
    @mpsshim.float64_on_cpu
    def fit(total):
        batches = []
        for _ in range(20):
            batch = torch.from_numpy(np.ones(4, "f"))
            total.add_(batch.mean())
            batches.append(weakref.ref(batch))
        return sum(batch() is not None for batch in batches)

    total = mps(0.0)
    assert fit(total) == 1 and total.item() == 20


def test_numbers_and_integers_promote_to_float64():
    @mpsshim.float64_on_cpu
    def promoted(x):
        mask, forty = x > 0, torch.tensor([40])
        results = torch.where(mask, 0.1, 0.0), torch.pow(10.0, forty), mask * 0.1, 1 / forty
        return [t.item() for t in results]

    assert promoted(mps(1.0)) == [0.1, 1e40, 0.1, 0.025]


def test_exact_inputs_get_exact_results():
    mpsshim.enable("narrow_float64")
    with mpsshim.float64("exact"):
        x = f64(1).to("mps").requires_grad_()
    result = mpsshim.float64_on_cpu(lambda t: t * (1 + 1e-12))(x)
    result.backward()
    assert result.is_mps and result.item() == x.grad.item() == 1 + 1e-12
