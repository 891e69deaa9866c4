"""`mpsshim demo`: train `demo_model.py` without the shim, then with it."""

import argparse
import subprocess
import sys

from mpsshim.base.stderr import say
from mpsshim.cli import subprocesses

_COMMAND = [sys.executable, "-m", "mpsshim.cli.demo_model"]
_NO_DEVICE = 3


def main(options: argparse.Namespace) -> int:
    simulate = "0" if sys.platform == "darwin" else "1"
    where = "this Mac's GPU" if simulate == "0" else "a simulated mps device, not on Apple hardware"
    print(
        f"Training a probit classifier on float64 data, on {where}.\n\nWithout mpsshim:", flush=True
    )
    status = subprocess.call(
        _COMMAND, env=subprocesses.environment(MPSSHIM="0", MPSSHIM_SIMULATE=simulate)
    )
    if status == _NO_DEVICE:
        say("mpsshim: there is no mps device to train on; `mpsshim doctor` says more")
        return 1
    print("\nThe same script with MPSSHIM=1:", flush=True)
    return subprocess.call(
        _COMMAND, env=subprocesses.environment(MPSSHIM="1", MPSSHIM_SIMULATE=simulate)
    )
