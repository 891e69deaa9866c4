"""Turn mpsshim on in every interpreter that finds this file; `MPSSHIM=0` still turns it off.

Put this folder on PYTHONPATH, or copy the file into an environment's site-packages. Python runs
only the first `sitecustomize` that it finds, so this one goes on to run the one that it shadows.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _start_mpsshim() -> None:
    try:
        import _mpsshim_boot
    except ImportError:  # mpsshim is not installed in this environment
        return
    _mpsshim_boot.start(by_default=True)


def _run_the_shadowed_one() -> None:
    folders = [os.path.realpath(entry) for entry in sys.path]
    here = os.path.realpath(os.path.dirname(__file__))
    later = folders[folders.index(here) :] if here in folders else folders
    spec = importlib.machinery.PathFinder.find_spec(
        "sitecustomize", [f for f in later if f != here]
    )
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_start_mpsshim()
if __name__ == "sitecustomize":
    _run_the_shadowed_one()
