import copy
import gc
import io

import pytest
import torch
from helpers import ROOT, TORCH, counting, mps, run

from mpsshim import simulator
from mpsshim.pytorch import kernels
from mpsshim_simulator import cases, ops
from mpsshim_simulator.faults import FAULTS
from mpsshim_simulator.versions import torch_version

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize("name", cases.CASES)
def test_it_fails_exactly_where_a_mac_is_known_to(name):
    assert bool(cases.failure(name)) == cases.is_assumed_to_fail(
        name, torch_version(), simulator.NEWEST_MACOS
    )


def test_every_fault_has_a_case():
    assert {row.name for row in FAULTS} - {"huge_attention", "huge_bmm"} == set(cases.FAULT_CASES)


def test_the_missing_ops_are_those_of_the_macos_wheel():
    listing = ROOT / "tests/simulator/missing_ops/{}.{}.0.txt".format(*torch_version())
    if not listing.exists():
        pytest.skip("no list for this release")
    on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    missing = {name for name in on_cpu if name.startswith("aten::") and kernels.is_missing(name)}
    # The lists leave out what is registered by hand rather than from torch's table.
    missing = {
        name for name in missing if "quantized_gru" not in name and "quantized_lstm" not in name
    }
    assert missing - {"aten::_slow_conv2d_forward"} == set(listing.read_text().split())


def test_the_copy_to_cpu_float64_goes_wrong_as_in_each_release():
    target = torch.zeros(1, dtype=torch.float64)
    if TORCH == 14:
        assert target.copy_(mps(1.0)).item() == 0
    else:
        error = (TypeError, "to float64") if TORCH < 14 else (RuntimeError, "Undefined type Double")
        with pytest.raises(error[0], match=error[1]):
            target.copy_(mps(1.0))


@pytest.mark.slow
def test_the_fallback_variable_is_read_as_torch_loads_and_counts_transfers():
    code = """
        import os, torch
        os.environ["PYTORCH_ENABLE_MPS_FALLBACK"] = "1"
        from mpsshim.simulator import counts
        x, before = torch.ones(3, device="mps"), counts()
        x.mode(), x.mode()
        print(*[counts()[name] - before[name] for name in ("fallbacks", "transfers")])
    """
    assert "'aten::mode' is not currently implemented" in run(code, status=1).stderr
    done = run(code, PYTORCH_ENABLE_MPS_FALLBACK=1)
    assert done.stdout.split() == ["2", "6"] and done.stderr.count("will fall back") == 1


def test_generic_ops_that_ask_which_devices_they_support():
    assert torch.ldexp(mps(1.0, 3.0), mps(2, 1)).tolist() == [4, 6]


def test_counts():
    with counting() as used:
        (torch.ones(2).to("mps").sin()).cpu()
    assert used == {"kernels": 1, "transfers": 2, "fallbacks": 0, "waits": 2}


@pytest.mark.slow
def test_a_macos_version_can_be_chosen():
    code = "from torch.backends.mps import is_macos_or_newer as f; print(f(14, 4), f(14, 5))"
    assert run(code, MPSSHIM_SIMULATE_MACOS=" '14.4.1' ").stdout.split() == ["True", "False"]
    assert "takes a version" in run(code, MPSSHIM_SIMULATE_MACOS="Sonoma").stderr


def test_a_running_device_cannot_change_its_macos():
    simulator.start()
    simulator.start(simulator.NEWEST_MACOS)
    with pytest.raises(simulator.SimulatorError, match="set MPSSHIM_SIMULATE_MACOS before"):
        simulator.start((14, 0))
    with pytest.raises(TypeError, match="pair of integers"):
        simulator.start("14.0")
    assert torch.backends.mps.is_macos_or_newer(*simulator.NEWEST_MACOS)


def test_torch_3_is_newer_than_any_torch_2(monkeypatch):
    def assumed(release):
        failing = [n for n in cases.CASES if cases.is_assumed_to_fail(n, release, (15, 1))]
        return failing, [row for row in FAULTS if row.exists_in(release, (15, 1))]

    monkeypatch.setattr(torch, "__version__", "3.0.0.dev20300101+cpu")
    assert torch_version() == (3, 0)
    assert assumed((3, 0)) == assumed((2, 50)) != assumed((2, 4))
    assert "float64" in assumed((3, 0))[0]
    assert [op for op, kind in ops.kernels((3, 0)).items() if kind == "cpu"] == [
        "embedding_renorm_"
    ]


def test_the_compiled_device_knows_that_torch_3_is_newer():
    code = """
        import sys, torch
        from mpsshim import simulator
        # Changing torch.__version__ instead would have the device compiled again.
        sys.modules["mpsshim_simulator.control"].torch_version = lambda: (3, 0)
        simulator.start()
        torch.zeros(1, dtype=torch.float64).copy_(torch.ones(1, device="mps"))
    """
    assert "Undefined type Double" in run(code, status=1, MPSSHIM=0, MPSSHIM_SIMULATE=None).stderr


ALLOCATIONS = {
    "factory": lambda: torch.empty(10, device="mps"),
    "result": lambda: torch.ones(10, device="mps").sin(),
    "view": lambda: torch.ones(10, device="mps")[:2],
    "resized": lambda: torch.ones(1, device="mps").resize_(10),
    "grown out": lambda: torch.sin(torch.ones(10, device="mps"), out=torch.empty(0, device="mps")),
    "non-blocking upload": lambda: torch.ones(10).to("mps", non_blocking=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ALLOCATIONS)
def test_memory_is_allocated_exactly_while_a_tensor_lives(name):
    gc.collect()
    before = torch.mps.current_allocated_memory()
    tensor = ALLOCATIONS[name]()
    assert torch.mps.current_allocated_memory() == before + 40
    del tensor
    assert torch.mps.current_allocated_memory() == before


def test_overlap_and_out_resizing():
    x = torch.arange(4.0, device="mps")
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    out = torch.empty(0, device="mps")
    assert torch.add(x, 1, out=out).tolist() == [1, 2, 3, 4]
    with pytest.raises(RuntimeError, match="dimensions <= 16"):
        torch.empty([1] * 17, device="mps")


def test_generators_events_memory_and_files():
    draws = [
        torch.rand(2, device="mps", generator=torch.Generator("mps").manual_seed(1)) for _ in "ab"
    ]
    assert draws[0].equal(draws[1])
    start, end = torch.mps.Event(True), torch.mps.Event(True)
    start.record(), end.record()
    assert start.elapsed_time(end) >= 0
    before = torch.mps.current_allocated_memory()
    block = torch.ones(1000, device="mps") * 2
    assert torch.mps.current_allocated_memory() - before == 4000
    if hasattr(getattr(torch, "accelerator", None), "empty_cache"):
        torch.accelerator.empty_cache()
    file = io.BytesIO()
    torch.save(copy.deepcopy(block), file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).equal(block)


def test_a_torch_with_real_mps_gets_a_clear_message():
    code = "import torch; torch._C._has_mps = True; import mpsshim; mpsshim.simulator.start()"
    assert "already has a real MPS" in run(code, status=1, MPSSHIM_SIMULATE=None).stderr
