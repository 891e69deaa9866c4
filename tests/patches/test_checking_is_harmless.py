"""A right program gives the same bits under `heal` and `verify`, and neither finds a fault in it."""

import pytest
import torch
from helpers import mps, recorded

import mpsshim


def tied(write):
    def program():
        weight, other = mps(1.0, 2.0), mps(3.0, 5.0)
        write([weight, other, weight.detach()])
        return weight, other

    return program


def on_views(write):
    def program():
        x = torch.arange(1.0, 13.0, device="mps")
        return write(x), x

    return program


def compiled(function, *shape):
    return lambda: torch.compile(function(), backend="aot_eager")(torch.ones(shape, device="mps"))


def with_a_graph_break(x):
    y = x.sin()
    return (y * 3 if y.sum().item() > 0 else y).cos()


class Tagged(torch.Tensor):
    pass


def sparse_gradient():
    table = torch.nn.EmbeddingBag(3, 2, sparse=True).to("mps")
    table(torch.tensor([[0, 2]], device="mps")).sum().backward()
    return table.weight.grad.to_dense()


PROGRAMS = {
    "a subclass": lambda: [Tagged(data).tolist() for data in (mps(1.0), [2.0], torch.ones(1))],
    "as_subclass": lambda: mps(1.0).as_subclass(Tagged).tolist(),
    "a sparse gradient": sparse_gradient,
    "a compiled subclass": compiled(lambda: lambda x: Tagged(x.sin()) * 2, 3),
    "tied": tied(lambda ts: torch._foreach_mul_(ts, 0.5)),
    "tied, and read": tied(lambda ts: torch._foreach_add_(ts, ts[::-1])),
    "tied, crosswise": tied(lambda ts: torch._foreach_lerp_(ts[:2], ts[1:], 0.25)),
    "overlapping rows": on_views(lambda x: torch._foreach_mul_([x[:8], x[4:]], 3.0)),
    "a row that is read later": on_views(
        lambda x: torch._foreach_add_([x[:4], x[4:8]], [x[8:], x[:4]])
    ),
    "columns": on_views(lambda x: x[::2].add_(x[1::2])),
    "strides that torch cannot judge": on_views(lambda x: x[2::2].add_(x[:-2:2])),
    "an alias that torch takes for another tensor": on_views(
        lambda x: x[::2].index_add_(0, torch.arange(6, device="mps"), x[::2])
    ),
    "out is the input": on_views(lambda x: torch.mul(x, x.view(-1), out=x.view(-1))),
    "another dtype": on_views(lambda x: torch._foreach_neg_([x, x.view(torch.int32)[:1]])),
    "an expanded target": on_views(lambda x: x[:1].expand(3).fill_(7)),
    "a fill that reads itself": on_views(lambda x: x.div_(13).bernoulli_(x)),
    "a fill that reads its alias": on_views(lambda x: x.div_(13).bernoulli_(x.detach())),
    "a NaN mean": lambda: torch.zeros(64, device="mps").normal_(torch.nan).isnan(),
    "forward mode": lambda: torch.func.jvp(lambda x: x * mps(2.0), (mps(1.0),), (mps(3.0),)),
    "a hessian": lambda: torch.func.hessian(lambda x: (x * mps(2.0, 3.0)).exp().sum())(
        mps(1.0, 0.5)
    ),
    "a graph break": compiled(lambda: with_a_graph_break, 5, 7),
    "a compiled LSTM": compiled(lambda: torch.nn.LSTM(3, 2).to("mps"), 4, 1, 3),
}
COMPILED = ("a graph break", "a compiled subclass", "a compiled LSTM")


def outcome(name):
    if name in COMPILED:
        torch.compiler.reset()
    torch.manual_seed(0)
    return PROGRAMS[name](), torch.rand(1, device="mps")


@pytest.mark.parametrize("patches", [["heal"], ["verify"], ["heal", "verify"]], ids="+".join)
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_the_same_bits(name, patches):
    mpsshim.enable()
    wanted = outcome(name)
    mpsshim.enable(*patches)
    torch.testing.assert_close(outcome(name), wanted, rtol=0, atol=0)
    found = [event.what for event in recorded() if event.kind == "finding"]
    assert not found or (name == "a NaN mean" and "verify" in patches)


@pytest.mark.parametrize("patches", [["heal"], ["verify"], ["heal", "verify"]], ids="+".join)
def test_a_call_that_cannot_be_judged_is_counted(patches):
    mpsshim.enable(*patches)
    for name in ("tied", "columns", "overlapping rows"):
        outcome(name)
        assert mpsshim.report().to_dict()["checked"]["unjudged"] == (name == "overlapping rows")
    assert "1 call could not be judged" in mpsshim.report().summary()
