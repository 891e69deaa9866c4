"""0-dim float64 tensors, tensors that are only sizes, and values that narrowing ruins."""

import operator
import warnings

import numpy as np
import pytest
import torch
from helpers import TORCH, f64, fails_without_patch, mps, run, same

import mpsshim

F64 = torch.float64

WITH_A_SCALAR = {
    "product": lambda x, s: x.sum() * s,
    "reflected": lambda x, s: s / x.sum() - s ** x.sum(),
    "integers": lambda x, s: x.detach().long() * s + x,
    "function": lambda x, s: torch.maximum(x.sum(), s) + torch.atan2(s, x.sum()),
    "method": lambda x, s: x.sum().clamp(max=s) + x[0].hypot(s),
    "where": lambda x, s: torch.where(x[0] > 5, x[0], s) * x[1],
    "floor": lambda x, s: x[0] * s + x[1].detach() // s.detach(),
    "composite": lambda x, s: torch.dist(x[0], s) + torch.kron(x[1], s),
    "*=": lambda x, s: operator.imul(x.sum(), s),
    "/=": lambda x, s: operator.itruediv(x.sum(), s) + x.sum().div_(s),
    "**=": lambda x, s: operator.ipow(x.sum(), s) + x.sum().pow_(s),
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "narrow", "exact"])
@pytest.mark.parametrize("name", WITH_A_SCALAR)
def test_a_float64_scalar_forward_and_backward(name, mode):
    def program(device):
        x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
        scalar = torch.tensor(2.5, dtype=F64, requires_grad=True)
        result = WITH_A_SCALAR[name](x, scalar)
        result.sum().backward()
        assert (result.device.type, scalar.grad.dtype, scalar.grad.is_cpu) == (device, F64, True)
        return result, x.grad, scalar.grad

    with fails_without_patch():
        program("mps")
    mpsshim.enable("narrow_float64")
    with mpsshim.float64(mode):
        same(program("mps"), program("cpu"))


def test_a_scalars_gradient_does_not_depend_on_what_ran_before():
    mpsshim.enable("narrow_float64")
    for device in ("cpu", "mps"):
        weight = torch.ones(3, device=device, requires_grad=True)
        scale = torch.tensor(0.5, dtype=F64, requires_grad=True)
        for _ in range(40):
            (weight * scale).square().sum().cpu().backward()
        assert scale.grad.item() == 120


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["narrow", "exact"])
@pytest.mark.parametrize("name", ["zeros", "ones", "eye", "rand", "arange", "empty"])
def test_a_size_on_mps_moves_no_result(name, mode):
    mpsshim.enable("narrow_float64")
    with mpsshim.float64(mode):
        made = getattr(torch, name)(mps(0, 2).max() + 1, dtype=F64)
    assert (made.device.type, made.dtype, len(made)) == ("cpu", F64, 3)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["narrow", "exact"])
def test_bincount_with_integer_weights(mode):
    if TORCH >= 8:  # before that, MPS counts in the weights' dtype
        with fails_without_patch(TypeError, match="float64"):
            mps(0, 1, 1).bincount(mps(1, 2, 3))
    mpsshim.enable("narrow_float64")
    with mpsshim.float64(mode):
        assert mps(0, 1, 1).bincount(mps(1, 2, 3)).tolist() == [1, 5]
        assert torch.bincount(mps(0, 1, 1), weights=mps(1, 2, 3)).tolist() == [1, 5]


TINY = torch.finfo(F64).tiny
IDS = torch.tensor([1_700_000_000, 1_700_000_001])
RUINS = {
    "clamp": lambda x: x.clamp(min=TINY),
    "clamp in place": lambda x: x.clamp_min_(1e-300),
    "sum": lambda x: TINY + x,
    "difference": lambda x: TINY - x,
    "product": lambda x: x * 1e300,
    "scalar tensor": lambda x: x + torch.tensor(TINY, dtype=F64),
    "where": lambda x: torch.where(x > 0, x, TINY),
    "fill": lambda x: x.masked_fill_(x == 0, TINY),
    "comparison": lambda x: x < TINY,
    "assigned number": lambda x: x.__setitem__(0, TINY),
    "assigned ids": lambda x: x.__setitem__(slice(None), IDS.to("mps")),
    "copy_": lambda x: x.copy_(IDS),
    "type_as": lambda x: IDS.to("mps").type_as(x),
    "to its dtype": lambda x: IDS.to(x.device, x.dtype),
    "to it": lambda x: IDS.double().to(x),
    "added ids": lambda x: x + IDS.to("mps"),
    "joined ids": lambda x: torch.cat([x, IDS.to("mps")]),
    "new_tensor": lambda x: x.new_tensor(IDS.tolist()),
    "NumPy's tiny": lambda x: x + np.finfo(np.float64).tiny,
    "alias": lambda x: torch.hstack([x, IDS.to("mps")]),
    "equality": lambda x: x == IDS.to("mps"),
    "new_full": lambda x: x.new_full((1,), TINY),
    "full_like": lambda x: torch.full_like(x, TINY),
    "index_fill": lambda x: x.index_fill(0, mps(0), TINY),
    "eps": lambda x: torch.logit(x, eps=TINY),
    "number in its dtype": lambda x: torch.tensor(TINY, dtype=x.dtype, device=x.device),
    "array in its dtype": lambda x: torch.as_tensor(IDS.numpy(), dtype=x.dtype, device=x.device),
    "cumsum": lambda x: mps(1_700_000_000, 1).cumsum(0, dtype=F64),
}


@pytest.mark.slow
@pytest.mark.parametrize("route", RUINS)
def test_every_route_by_which_a_value_is_ruined_warns(route):
    mpsshim.enable("narrow_float64")
    x = f64(0, 0).to("mps")
    with pytest.warns(mpsshim.PrecisionWarning, match="MPSSHIM_FLOAT64=exact") as caught:
        RUINS[route](x)
    assert [warning.filename for warning in caught] == [__file__]


def test_ordinary_values_get_no_warning():
    mpsshim.enable("narrow_float64")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        x = f64(0, 1).to("mps")
        results = x.clamp(1e-30, torch.inf), x * mps(2, 3), x + 0.0, x[IDS * 0], f64(0) + TINY
    assert [t.sum().item() for t in results] == [1, 3, 1, 0, TINY]


@pytest.mark.slow
def test_a_watched_tensor_can_still_be_swapped():
    code = """
        import mpsshim, torch
        torch.ones(1, device="mps")
        torch.__future__.set_swap_module_params_on_conversion(True)
        assert torch.nn.Linear(2, 2).double().to("mps").weight.is_mps
    """
    run(code)


@pytest.mark.parametrize("mode", ["narrow", "exact"])
@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_a_comparison_with_a_float64_scalar(name, mode, monkeypatch):
    def comparisons(device):
        compare, method = getattr(operator, name), getattr(torch.Tensor, name)
        best, loss = torch.tensor(0.5, dtype=torch.float64), torch.tensor(0.25, device=device)
        counts = torch.arange(3, device=device)
        found = [compare(loss, best), compare(best, loss), method(counts, other=best * 2)]
        found += [getattr(torch, name)(loss, best / 2), getattr(loss.clone(), f"{name}_")(best)]
        if TORCH >= 13:  # where the shim decides, a near tie goes the CPU's way
            found.append(compare(loss, best / 2 + 1e-12))
        return found

    if TORCH >= 13:
        with fails_without_patch(match="Undefined type Double"):
            comparisons("mps")
    monkeypatch.setenv("MPSSHIM_FLOAT64", mode)
    mpsshim.enable("narrow_float64")
    assert all(t.is_mps for t in comparisons("mps"))
    same(comparisons("mps"), comparisons("cpu"))


@pytest.mark.skipif(TORCH < 13 or not hasattr(torch.jit, "trace"), reason="MPS takes it")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_comparison_with_a_float64_scalar_in_a_trace_and_under_vmap():
    mpsshim.enable("narrow_float64")
    best, losses = torch.tensor(0.5, dtype=torch.float64), torch.tensor([0.25, 0.75], device="mps")
    traced = torch.jit.trace(lambda loss: loss < best, losses[0])
    assert [traced(loss).item() for loss in losses] == [True, False]
    assert torch.vmap(lambda loss: loss < best)(losses).tolist() == [True, False]
