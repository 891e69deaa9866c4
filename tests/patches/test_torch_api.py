import pytest
import torch
from helpers import TORCH, fails_without_patch, mps, same
from torch.utils.data import DataLoader

import mpsshim


def test_a_tensors_own_type_name():
    with fails_without_patch(ValueError, match="invalid type"):
        mps(1, 0).type(mps(0.5).type())
    mpsshim.enable("torch_api")
    for source in (mps(1, 0), torch.tensor([1, 0])):
        result = source.type(mps(0.5).type())
        assert (result.is_mps, result.dtype, result.tolist()) == (True, torch.float32, [1, 0])


def test_pin_memory():
    if TORCH < 14:
        with fails_without_patch(RuntimeError, match=r"different device|_pin_memory"):
            torch.ones(2).pin_memory()
    mpsshim.enable("torch_api")
    pinned = torch.ones(2).pin_memory()
    assert pinned.is_cpu and pinned.to("mps").tolist() == [1, 1]


DRAWS = {
    "randn": lambda d, g: torch.randn(3, generator=g, device=d),
    "randperm": lambda d, g: torch.randperm(9, generator=g, device=d),
    "randint": lambda d, g: torch.randint(9, (3,), generator=g, device=d),
    "in place": lambda d, g: torch.nn.init.normal_(
        torch.nn.Parameter(torch.empty(3, device=d)), generator=g
    ),
    "multinomial": lambda d, g: torch.ones(9, device=d).multinomial(3, generator=g),
    "out": lambda d, g: torch.rand(3, generator=g, out=torch.empty(3, device=d)),
    "leaf": lambda d, g: torch.rand(3, generator=g, device=d, requires_grad=True),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_cpu_generator_gives_the_cpus_numbers(name):
    def draw(device):
        return DRAWS[name](device, torch.Generator().manual_seed(3))

    with fails_without_patch(RuntimeError, match="generator"):
        draw("mps")
    mpsshim.enable("torch_api")
    assert draw("mps").is_mps and draw("mps").is_leaf
    assert draw("mps").requires_grad == draw("cpu").requires_grad
    same(draw("mps"), draw("cpu"))


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_shuffling_under_a_default_device(generator):
    def epoch():
        with torch.device("mps"):
            return sorted(map(int, DataLoader(range(5), shuffle=True, generator=generator)))

    with fails_without_patch(RuntimeError, match="generator"):
        epoch()
    mpsshim.enable("torch_api")
    assert epoch() == [0, 1, 2, 3, 4]


def test_autocast():
    if TORCH < 5:
        with fails_without_patch(RuntimeError, match=r"unsupported (autocast|scalarType)"):
            torch.autocast("mps", enabled=False)
    mpsshim.enable("torch_api")
    with torch.autocast("mps"):
        result = mps([2.0]) @ mps([3.0])
    assert (result.item(), result.dtype) == (6, torch.float16 if TORCH >= 5 else torch.float32)
