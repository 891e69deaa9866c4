"""The cache that grows with each shape, and a GPU that runs out of memory."""

import pytest
import torch
from helpers import TORCH, counting, enable_alone, only, recorded, run, same
from torch import nn

from mpsshim import simulator
from mpsshim.patches import memory

pytestmark = [pytest.mark.simulator, pytest.mark.skipif(TORCH < 5, reason="no recommended size")]
empties = pytest.mark.skipif(TORCH < 13, reason="empty_cache() leaves the graphs")
MIB = 2**20
LENGTHS = range(2000, 6000, 25)


@pytest.fixture
def limit():
    """32 MiB to spare, beyond what earlier tests have left."""
    torch.mps.empty_cache()
    size = torch.mps.current_allocated_memory() + 32 * MIB
    with simulator.memory_limit(size):
        yield size


def train(layer, x):
    layer(x.to("mps")).sum().backward()


@torch.no_grad()
def evaluate(layer, x):
    layer(x.to("mps")).sum().item()


def generate(layer, x):
    layer(torch.ones(x.shape, device="mps")).detach().cpu()


def peak_over(lengths, step):
    layer, held = nn.Linear(64, 64).to("mps"), []
    for length in lengths:
        step(layer, torch.ones(length, 64))
        held.append(torch.mps.driver_allocated_memory())
    if step is train:
        same(layer.bias.grad[0], torch.tensor(float(sum(lengths))))
    return max(held)


@empties
@pytest.mark.parametrize("step", [train, evaluate, generate])
def test_many_shapes_stay_under_the_recommended_size(step, limit):
    assert peak_over(LENGTHS, step) > 1.5 * limit
    torch.mps.empty_cache()
    enable_alone("memory")
    assert peak_over(LENGTHS, step) < 0.75 * limit
    times = sum(event.count for event in recorded())
    assert {event.message for event in recorded()} == {"cache-emptied"}
    assert 0 < times <= len(LENGTHS) / memory.RISES and sum(e.bytes for e in recorded()) > limit


@pytest.mark.parametrize("step", [train, evaluate, generate])
def test_steady_shapes_never_empty_it_however_much_they_need(step, limit):
    lengths = [20000] * 9 + [7000, 12000] * 2  # batches, the last one, and validation
    with counting() as bare:
        peak_over(lengths * 3, step)
    enable_alone("memory")
    with counting() as used:
        peak_over(lengths * 3, step)
    spare = torch.mps.driver_allocated_memory() - torch.mps.current_allocated_memory()
    assert spare > memory.SHARE * limit and used == bare and not recorded()


def test_an_older_torch_is_left_its_cache(limit):
    enable_alone("memory")
    peak_over(LENGTHS[:12], train)
    assert bool(recorded()) == (TORCH >= 13)


FULL_GPU = """
    import torch, mpsshim_simulator as simulator
    limit = simulator.memory_limit(2**20)
    limit.__enter__()
    x = torch.ones(400_000).to("mps")
    print(x.sum().item())
"""


@pytest.mark.slow
def test_a_full_gpu_gives_zeros_and_the_summary_says_so():
    if TORCH >= 15:
        assert "the GPU's memory is full" in run(FULL_GPU, status=1, MPSSHIM=1).stderr
        return
    silent, warned = run(FULL_GPU), run(FULL_GPU, **only("memory"))
    assert (silent.stdout, silent.stderr) == ("0.0\n", "")
    assert "upgrade to torch 2.15" in warned.stderr
    assert (
        "Can I trust the numbers? Check them first" in warned.stderr and "[memory]" in warned.stderr
    )


@pytest.mark.slow
def test_running_out_gets_a_hint_and_the_error_reaches_the_program():
    done = run("import mpsshim, torch; torch.empty(2**40, device='mps')", status=1)
    assert "RuntimeError: MPS backend out of memory" in done.stderr
    assert "mpsshim: the GPU's memory is full" in done.stderr


def test_the_allocator_drops_its_cache_before_it_refuses(limit):
    for size in range(20, 30):
        torch.empty(size * MIB, dtype=torch.uint8, device="mps")
    with pytest.raises(RuntimeError, match="MPS backend out of memory"):
        torch.empty(2 * limit, dtype=torch.uint8, device="mps")


@pytest.mark.slow
def test_a_forked_child_does_not_ask_metal():
    code = """
        import os, torch
        torch.ones(1, device="mps").cpu()
        if os.fork() == 0:
            torch.mps.driver_allocated_memory = lambda: os._exit(1)
            torch.ones(1).cpu().tolist(), os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run(code, **only("memory")).stdout == "0\n"
