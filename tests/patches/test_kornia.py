import pytest
import torch
from helpers import has_torchscript, same

import mpsshim

kornia = pytest.importorskip("kornia")


def homography(device, dtype=torch.float64):
    points = torch.rand(1, 8, 2, dtype=dtype, generator=torch.Generator().manual_seed(0)).to(device)
    return kornia.geometry.find_homography_dlt(points, points.sin(), solver="svd").cpu()


@mpsshim.float64("exact")
def test_float64_keeps_its_digits():
    mpsshim.enable("narrow_float64")
    assert (homography("mps") - homography("cpu")).abs().max() > 1e-9
    mpsshim.enable("kornia")
    same(homography("mps"), homography("cpu"), rtol=0, atol=1e-13)


def test_float32_still_avoids_float64():
    mpsshim.enable("kornia")
    same(homography("mps", torch.float32), homography("cpu", torch.float32), atol=1e-3)


@has_torchscript
def test_its_callers_can_still_be_scripted():
    mpsshim.enable("kornia")
    x = torch.rand(10, 3)
    same(torch.jit.script(kornia.enhance.zca_mean)(x)[0], kornia.enhance.zca_mean(x)[0])
