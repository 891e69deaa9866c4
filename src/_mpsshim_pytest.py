"""The pytest plugin: `pytest --mps-simulate` gives a suite an `mps` device. Inert unless asked.

It lies outside the package because pytest imports it always, and importing `mpsshim` activates.
"""

import argparse
import os
import sys

import pytest

import _mpsshim_boot as boot
from _mpsshim_env import switch


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mpsshim")
    group.addoption(
        "--mps-simulate",
        action="store_true",
        help="provide an mps device (the real one on a Mac), and list the lines that need mpsshim",
    )
    group.addoption(
        "--mps-device",
        choices=("default", "cuda"),
        type=str.lower,
        help="as --mps-simulate, and make mps the default device, or what the suite calls cuda",
    )
    group.addoption("--mps-shim", action="store_true", help="turn mpsshim on, as MPSSHIM=1 does")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest, which may ask whether MPS is available."""
    options = early_config.known_args_namespace
    has_device = options.mps_simulate or options.mps_device
    if not (has_device or options.mps_shim):
        return
    if options.mps_device == "cuda" and switch("MPSSHIM") is False:
        raise pytest.UsageError("--mps-device=cuda needs mpsshim, which MPSSHIM=0 keeps off")
    if options.mps_shim and switch("MPSSHIM") is not False:
        os.environ["MPSSHIM"] = "1"
    if has_device and sys.platform != "darwin":
        os.environ["MPSSHIM_SIMULATE"] = "1"
    os.environ.setdefault("MPSSHIM_LOG", "quiet")  # the terminal summary has it all
    if options.mps_device == "cuda":
        _redirect_cuda(alone=not options.mps_shim)
    boot.start()
    if options.mps_device == "default":
        _require_device()
        _set_default_device(options)


def pytest_configure(config: pytest.Config) -> None:
    if has_device := config.option.mps_simulate or config.option.mps_device:
        _require_device()
    if config.option.mps_shim:
        import mpsshim  # noqa: F401  # before xdist starts workers, so that they report to this process
    if has_device or config.option.mps_shim:
        from _mpsshim_pytest_report import Closing

        config.pluginmanager.register(Closing(config), "mpsshim-lines")


def pytest_runtest_setup(item: pytest.Item) -> None:
    """An earlier test may have left another default device."""
    _set_default_device(item.config.option)


def _require_device() -> None:
    import torch

    if not torch.backends.mps.is_available():  # its MPS tests would be skipped in silence
        raise pytest.UsageError(
            "--mps-simulate: no mps device; `MPSSHIM_SIMULATE=1 python -c 'import torch'` prints why"
        )


def _set_default_device(options: argparse.Namespace) -> None:
    if options.mps_device == "default":
        import torch

        torch.set_default_device("mps:0")


def _redirect_cuda(alone: bool) -> None:
    """Turn on the `cuda` patch, for child processes too. `alone`, it repairs nothing."""
    os.environ.update(MPSSHIM="1", MPSSHIM_CUDA="on")
    import mpsshim

    if alone:
        others = (name for name in mpsshim.status() if name != "cuda")
        os.environ.update({f"MPSSHIM_{name.upper()}": "off" for name in others})
    mpsshim.enable()
