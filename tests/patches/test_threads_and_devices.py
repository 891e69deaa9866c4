"""The two crashes that come of how a program uses MPS, and not of what it computes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import TORCH, enable_alone, mps

import mpsshim
from mpsshim import simulator
from mpsshim.patches.kernel_bugs import threads

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize(
    "solve",
    [
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=True),
        lambda a, b: torch.triangular_solve(b, a),
        torch.linalg.solve,
    ],
)
@pytest.mark.parametrize("devices", [("cpu", "mps"), ("mps", "cpu")])
def test_a_solver_refuses_two_devices_instead_of_crashing(solve, devices):
    if solve is torch.linalg.solve and TORCH < 7:
        pytest.skip("this torch has no such kernel")
    a, b = (torch.eye(2, device=device) for device in devices)
    with pytest.raises(simulator.SimulatedAbort), simulator.surviving_aborts():
        solve(a, b)
    mpsshim.enable("kernel_bugs")
    with pytest.raises(RuntimeError, match="same device"), simulator.surviving_aborts():
        solve(a, b)


@pytest.fixture
def warned(monkeypatch):
    seen = []
    monkeypatch.setattr(threads, "warn", seen.append)
    enable_alone("kernel_bugs")
    return seen


def in_thread(work, meanwhile=lambda: None):
    done, may_end = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (work(), done.set(), may_end.wait()))
    thread.start()
    done.wait()
    meanwhile()
    may_end.set()
    thread.join()


def step():
    x = mps(1.0).requires_grad_()
    x.register_hook(lambda gradient: gradient.cpu().to("mps"))  # runs in autograd's thread
    (x * x).sum().backward()


def test_two_threads_on_mps_are_warned_of_once(warned):
    in_thread(step, meanwhile=step)
    in_thread(step)
    assert ["upgrade to torch 2.15" in message for message in warned] == [True] * (TORCH < 15)


@pytest.mark.skipif(TORCH >= 15, reason="threads are safe")
def test_a_pool_that_converts_weights_takes_turns():
    """https://github.com/huggingface/trl/issues/7220"""
    saved = [torch.full((4,), n, dtype=torch.bfloat16) for n in range(25)]

    def load():
        with simulator.surviving_aborts(), simulator.races(), ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda t: t.to(device="mps", dtype=torch.float32), saved))

    with pytest.raises(simulator.SimulatedAbort, match="two threads"):
        load()
    mpsshim.enable("kernel_bugs")
    assert torch.stack(load()).mean(1).tolist() == list(range(25))


def test_autograds_thread_and_threads_on_the_cpu_are_not(warned):
    in_thread(lambda: torch.ones(2).to(torch.float64).tolist(), meanwhile=step)
    assert not warned
