import pytest
import torch
from helpers import fails_without_patch, recorded, same

import mpsshim

normal = pytest.importorskip("nflows.distributions.normal")
CLASSES = [normal.StandardNormal, normal.ConditionalDiagonalNormal, normal.DiagonalNormal]


def moved(cls):
    return torch.nn.Sequential(cls([2])).to("mps")[0]


def built_there(cls):
    with torch.device("mps"):
        return cls([2])


@pytest.mark.parametrize("place", [moved, built_there])
@pytest.mark.parametrize("cls", CLASSES)
def test_log_prob_matches_the_cpu(cls, place):
    with fails_without_patch(TypeError, match="float64"):
        place(cls)
    mpsshim.enable("nflows")
    x, context = torch.randn(3, 2), torch.randn(3, 4)
    distribution = place(cls)
    assert all(t.is_mps for t in (*distribution.parameters(), *distribution.buffers()))
    same(distribution.log_prob(x.to("mps"), context.to("mps")), cls([2]).log_prob(x, context))
    assert recorded()[0].names == ["_log_z"] and "_log_z" not in distribution.state_dict()


@pytest.mark.parametrize("place", [moved, built_there])
@pytest.mark.parametrize("cls", CLASSES)
def test_under_exact_the_buffer_and_the_result_have_the_dtypes_of_the_cpu(cls, place):
    mpsshim.enable("nflows")
    x, context = torch.randn(3, 2), torch.randn(3, 4)
    with mpsshim.float64("exact"):
        distribution = place(cls)
    assert distribution._log_z.is_mps and distribution._log_z.item() == cls([2])._log_z.item()
    actual = distribution.log_prob(x.to("mps"), context.to("mps"))
    assert actual.is_mps
    torch.testing.assert_close(actual.cpu(), cls([2]).log_prob(x, context))


@pytest.mark.parametrize("cls", CLASSES)
def test_the_cpu_keeps_float64(cls):
    mpsshim.enable("nflows")
    assert cls([2]).to("cpu")._log_z.dtype is torch.float64 and recorded() == []
