import concurrent.futures
import copy
import io

import pytest
import torch
from helpers import ROOT, TORCH, counting, mps, run

from mpsshim import simulator
from mpsshim.pytorch import kernels
from mpsshim_simulator import cases
from mpsshim_simulator.faults import FAULTS

pytestmark = pytest.mark.simulator
AVAILABLE = "import torch; print(torch.backends.mps.is_available())"


@pytest.mark.parametrize("name", cases.CASES)
def test_it_fails_exactly_where_a_mac_is_known_to(name):
    assert bool(cases.failure(name)) == cases.is_assumed_to_fail(
        name, TORCH, simulator.NEWEST_MACOS
    )


def test_every_fault_has_a_case():
    assert {row.name for row in FAULTS} == set(cases.FAULT_CASES)


def test_the_missing_ops_are_those_of_the_macos_wheel():
    listing = ROOT / f"tests/simulator/missing_ops/2.{TORCH}.0.txt"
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
    assert used == {"kernels": 1, "transfers": 2, "fallbacks": 0}


def test_a_macos_version_can_be_chosen():
    code = "from torch.backends.mps import is_macos_or_newer as f; print(f(14, 4), f(14, 5))"
    assert run(code, MPSSHIM_SIMULATE_MACOS=" '14.4.1' ").stdout.split() == ["True", "False"]
    assert "takes a version" in run(code, MPSSHIM_SIMULATE_MACOS="Sonoma").stderr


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


@pytest.mark.slow
@pytest.mark.installation
def test_processes_that_start_together_compile_once(tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: run(AVAILABLE, XDG_CACHE_HOME=tmp_path), range(3)))
    assert [done.stdout for done in runs] == ["True\n"] * 3
    assert sum("compiling" in done.stderr for done in runs) == 1


def test_no_compiler_gets_a_clear_message(tmp_path):
    done = run(AVAILABLE, XDG_CACHE_HOME=tmp_path, CXX="no-such-compiler")
    assert done.stdout == "False\n" and "needs a C++ compiler" in done.stderr


def test_a_torch_with_real_mps_gets_a_clear_message():
    code = "import torch; torch._C._has_mps = True; import mpsshim; mpsshim.simulator.start()"
    assert "already has a real MPS" in run(code, status=1, MPSSHIM_SIMULATE=None).stderr
