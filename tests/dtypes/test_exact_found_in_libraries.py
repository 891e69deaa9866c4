"""What real libraries and scientists' programs do with float64, each cut down to a few lines."""

import contextlib
import warnings

import pytest
import torch
from helpers import assert_as_on_cpu

import mpsshim

MINUTES = torch.arange(100, dtype=torch.float64) / 1440
DATES = 2_460_000 + MINUTES


@pytest.mark.parametrize("dates", [DATES, -DATES, torch.stack([DATES, MINUTES], dim=1)])
def test_narrowing_warns_when_a_series_collapses(dates, monkeypatch):
    monkeypatch.setenv("MPSSHIM_STRICT", "precision")
    mpsshim.enable()
    with pytest.raises(mpsshim.StrictError, match="most neighbouring values equal"):
        dates.to("mps")


def test_large_values_that_stay_apart_give_no_warning():
    mpsshim.enable()
    noisy_constant = 2_460_000 + MINUTES * 1e-7
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for values in (2_460_000 + MINUTES * 1440, noisy_constant, torch.rand(999).double() * 1e7):
            values.to("mps")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("is_default", [False, True])
@pytest.mark.parametrize(
    ("make", "indices"),
    [("sparse_coo_tensor", [[[0, 1], [1, 0]]]), ("sparse_csr_tensor", [[0, 1, 2], [1, 0]])],
)
def test_a_sparse_tensor_is_made_of_float64_values(make, indices, is_default, exact):
    """linear_operator interpolates by such a matrix."""

    def program(device):
        values = torch.rand(2, dtype=torch.float64, device=device, requires_grad=True)
        parts = [torch.tensor(part, device=device) for part in indices]
        with torch.device(device) if is_default else contextlib.nullcontext():
            matrix = getattr(torch, make)(*parts, values, (2, 2))
        product = matrix.to_dense() @ values
        return product, torch.autograd.grad(product.sum(), values)

    assert_as_on_cpu(program)
