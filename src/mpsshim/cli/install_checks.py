"""Whether `MPSSHIM=1` reaches a new interpreter, and why not."""

import os
import site
import stat
import subprocess
import sys
from pathlib import Path

from mpsshim.cli import subprocesses


def pth_problem() -> str | None:
    """What keeps Python from running `mpsshim.pth`, as far as the file shows it."""
    folders = [
        *site.getsitepackages(),
        *([site.getusersitepackages()] if site.ENABLE_USER_SITE else []),
    ]
    files = [path for folder in folders if (path := Path(folder, "mpsshim.pth")).is_file()]
    if not files:
        return (
            f"mpsshim.pth is missing from {folders[0]}; reinstall mpsshim with pip "
            "(PYTHONPATH and `pip install --target` do not run .pth files)"
        )
    if all(getattr(path.stat(), "st_flags", 0) & stat.UF_HIDDEN for path in files):
        return f"{files[0]} has the hidden flag, so Python skips it; run: chflags nohidden '{files[0]}'"
    return None


def activation_problem() -> str | None:
    """Why `MPSSHIM=1` does not activate the shim in a new interpreter; None if it does."""
    code = "import sys, torch; sys.exit(0 if 'mpsshim' in sys.modules else 77)"
    environment = subprocesses.environment(MPSSHIM="1")
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    if done.returncode == 0:
        return None
    last = (done.stderr.strip().splitlines() or ["no message"])[-1]
    cause = pth_problem() if done.returncode == 77 else None
    return f"MPSSHIM=1 does not activate the shim: {cause or last}"


def sitecustomize_problem() -> str | None:
    """Which `sitecustomize` hides the one that imports mpsshim, since Python runs only the first."""
    places = (
        Path(entry, name)
        for entry in sys.path[1:]
        for name in ("sitecustomize.py", "sitecustomize/__init__.py")
    )
    files = [path for path in places if os.path.isfile(path)]
    ours = [path for path in files if b"mpsshim" in path.read_bytes()]
    if not ours or ours[0] == files[0]:
        return None
    return f"{ours[0]} is shadowed by {files[0]} and does not run; put its folder on PYTHONPATH"
