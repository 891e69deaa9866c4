"""The shim learns what it needs of the Mac without creating the Metal device."""

import platform
import sys

import pytest
import torch
from helpers import TORCH, run

from mpsshim.base import versions


@pytest.mark.simulator
@pytest.mark.slow
def test_importing_torch_and_working_on_the_cpu_do_not_create_the_device():
    code = """
        import torch, mpsshim, mpsshim_simulator
        assert mpsshim.status()["kernel_bugs"].state == "applied"
        torch.nn.Linear(2, 2).double()(torch.ones(2, dtype=torch.float64))
        mpsshim.report().to_dict()
        assert not mpsshim_simulator.device_was_created()
        torch.ones(1, device="mps")
        assert mpsshim_simulator.device_was_created()
    """
    run(code, MPSSHIM=1, MPSSHIM_CUDA=1, MPSSHIM_DEVICE_ALIGN=1, MPSSHIM_HEAL=1)


@pytest.mark.simulator
@pytest.mark.slow
def test_a_program_that_trains_on_the_cpu_writes_nothing_and_never_creates_the_device(tmp_path):
    code = f"""
        import atexit, os, sys
        atexit.register(lambda: print(mpsshim_simulator.device_was_created()))  # it runs last
        import mpsshim_simulator, torch

        def tell_of_writes(event, args):
            is_write = event == "os.mkdir" or (event == "open" and args[2] & os.O_CREAT)
            if is_write and str(args[0]).startswith(home):
                print("wrote", args[0], flush=True)

        home = os.environ["XDG_CACHE_HOME"] = {str(tmp_path)!r}  # once the simulator is loaded
        sys.addaudithook(tell_of_writes)
        import mpsshim

        for batch in torch.utils.data.DataLoader([1.0, 2.0], num_workers=1):
            batch.requires_grad_().sum().backward()
        mpsshim.report().summary()
    """
    done = run(code)
    assert "wrote" not in done.stdout and "[gpu-unused]" in done.stderr
    # The backward pass of an older torch creates the device by itself.
    assert done.stdout == (run(code, MPSSHIM=0).stdout if TORCH < 13 else "False\n")


@pytest.mark.parametrize(
    ("release", "is_15_1"), [("14.7.2", False), ("15.0", False), ("15.1", True), ("26", True)]
)
def test_the_version_of_macos_is_the_systems(release, is_15_1, monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: (release, ("", "", ""), "arm64"))
    assert versions.macos_at_least(15, 1) == is_15_1


@pytest.mark.parametrize("release", ["", "10.16"])
def test_torch_is_asked_only_if_the_system_does_not_say(release, monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: (release, ("", "", ""), "x86_64"))
    assert versions.macos_at_least(14) == torch.backends.mps.is_macos_or_newer(14, 0)


@pytest.mark.parametrize(
    ("release", "has_mps"), [("12.2", False), ("13.6", TORCH < 9), ("14.0", TORCH < 15)]
)
def test_a_macos_that_is_too_old_for_this_torch_has_no_mps(release, has_mps, monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: (release, ("", "", ""), "arm64"))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert versions.mps_available() == has_mps


@pytest.mark.parametrize(("release", "has_mps"), [("14.7", False), ("15.0", True)])
def test_torch_2_15_needs_macos_15(release, has_mps, monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: (release, ("", "", ""), "arm64"))
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(torch, "__version__", "2.15.0")
    assert versions.mps_available() == has_mps
