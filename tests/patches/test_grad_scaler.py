import pytest
import torch
from helpers import TORCH, counting, fails_without_patch, same

import mpsshim


def train(device, size=4):
    """Growth, two overflows and back-off, with factors that float32 does not hold exactly."""
    weight = torch.nn.Parameter(torch.ones(size, device=device))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    scaler = torch.amp.GradScaler(
        device, 1000.0, growth_factor=1.7, backoff_factor=0.3, growth_interval=2
    )
    scales = []
    for factor in (1, 1, 1, torch.inf, 1, torch.nan, 1, 1, 1):
        optimizer.zero_grad()
        scaler.scale(weight.square().sum() * factor).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return weight, scales


def test_matches_the_cpu():
    if TORCH < 8:
        with fails_without_patch(TypeError, match="Cannot convert a MPS Tensor to float64"):
            train("mps")
    mpsshim.enable("grad_scaler")
    (weight, scales), (expected_weight, expected_scales) = train("mps"), train("cpu")
    same(weight, expected_weight)
    assert scales == expected_scales and len(set(scales)) > 4


def test_it_is_needed_only_before_torch_2_8():
    mpsshim.enable()
    assert mpsshim.status()["grad_scaler"].state == ("applied" if TORCH < 8 else "not_needed")


@pytest.mark.simulator
def test_no_gradient_goes_to_the_cpu():
    mpsshim.enable("grad_scaler")
    weights = [torch.nn.Parameter(torch.ones(3, device="mps")) for _ in range(5)]
    scaler = torch.amp.GradScaler("mps")
    scaler.scale(sum(w.sum() for w in weights)).backward()
    with counting() as used:
        scaler.unscale_(torch.optim.SGD(weights, lr=0.1))
    assert used["transfers"] == used["fallbacks"] == 0
    assert weights[0].grad.tolist() == [1, 1, 1]


def test_misuse_raises_torchs_own_error():
    mpsshim.enable("grad_scaler")
    weight = torch.nn.Parameter(torch.ones(1, device="mps"))
    scaler, optimizer = torch.amp.GradScaler("mps"), torch.optim.SGD([weight], lr=0.1)
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    assert type(scaler._scale) is torch.Tensor
