import contextlib
import platform
import signal

import pytest
import torch
from helpers import counting, mps, run

from mpsshim import simulator

pytestmark = pytest.mark.simulator


@pytest.mark.slow
def test_an_abort_ends_the_process_and_only_use_creates_the_device():
    code = """
        import os, torch
        import mpsshim_simulator as simulator
        from mpsshim_simulator.cases import CASES

        def in_child(action):
            if not (child := os.fork()):
                try:
                    action()
                except BaseException:
                    os._exit(9)
                os._exit(simulator.device_was_created())
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)

        backend = torch.backends.mps
        in_child(lambda: (backend.is_built(), torch.manual_seed(0), torch.ones(2) + 1))
        in_child(backend.is_available)
        in_child(lambda: backend.is_macos_or_newer(14, 0))
        in_child(torch.mps.current_allocated_memory)
        in_child(lambda: torch.empty(1, device="mps"))
        with simulator.fault("sort_axis"):
            in_child(lambda: CASES["sort_axis"]("mps"))
        in_child(lambda: CASES["mixed_devices_in_solve"]("mps"))
    """
    done = run(code)
    assert list(map(int, done.stdout.split())) == [0, 1, 1, 1, 1, -signal.SIGABRT, -signal.SIGSEGV]
    assert "Axis = 4. This class only supports axis = 0, 1, 2, 3" in done.stderr


def test_a_survived_abort_cannot_be_swallowed():
    x = torch.ones(2, 2, 2, 2, 2, device="mps")
    with (
        simulator.fault("sort_axis"),
        pytest.raises(simulator.SimulatedAbort, match="Axis = 4"),
        simulator.surviving_aborts(),
        contextlib.suppress(Exception),
    ):
        x.sort(0)
    with simulator.fault("sort_axis"), simulator.surviving_aborts():
        assert x.sort(1).values.equal(x)


WAITS = {
    "kernel": (lambda x: (x + 1).sum(), 0),
    "item": (lambda x: x.sum().item(), 1),
    "download": (lambda x: x.cpu(), 1),
    "upload": (lambda x: x.copy_(torch.ones(2)), 1),
    "non-blocking download": (lambda x: x.to("cpu", non_blocking=True), 0),
    "nonzero": (lambda x: x.nonzero(), 1),
    "masked_select": (lambda x: x.masked_select(x > 1), 1),
    "unique": (lambda x: x.unique(), 1),
    "mask": (lambda x: x[x > 1], 1),
    "index": (lambda x: x[x.argmax(0, keepdim=True)], 0),
    "synchronize": (lambda x: torch.mps.synchronize(), 1),
}


@pytest.mark.parametrize("name", WAITS)
def test_waits(name):
    (action, waits), x = WAITS[name], mps(1.0, 2.0)
    with counting() as used:
        action(x)
    assert used["waits"] == waits


def test_the_platform_names_the_imitated_macos():
    assert platform.mac_ver()[0] == "{}.{}".format(*simulator.NEWEST_MACOS)


def test_a_kernel_that_asserts_on_its_operands_device():
    with pytest.raises(RuntimeError, match=r"Expected vec\.is_mps\(\) to be true"):
        torch.addmv(mps(1.0), mps([1.0]), torch.ones(1))
