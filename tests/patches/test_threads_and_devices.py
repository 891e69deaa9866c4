"""The two crashes that come of how a program uses MPS, and not of what it computes."""

import threading

import pytest
import torch
from helpers import TORCH, mps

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
    mpsshim.enable("kernel_bugs")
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
    assert ["two threads" in message for message in warned] == [True]


def test_autograds_thread_and_threads_on_the_cpu_are_not(warned):
    in_thread(lambda: torch.ones(2).to(torch.float64).tolist(), meanwhile=step)
    assert not warned
