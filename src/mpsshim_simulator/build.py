"""Compile `device.cpp` against the installed torch, once, into a cache."""

import contextlib
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from .errors import SimulatorError

SOURCE = Path(__file__).with_name("device.cpp")
TORCH = Path(torch.__file__).parent


def library() -> Path:
    """The compiled device, built now unless a cache has it."""
    build = f"{torch.__version__} {torch.version.git_version} {torch._C._GLIBCXX_USE_CXX11_ABI}"
    build += f" {(_torch_folder('lib', 'libtorch_cpu.so') / 'libtorch_cpu.so').stat().st_size}"
    name = f"device-{hashlib.sha256(SOURCE.read_bytes() + build.encode()).hexdigest()[:16]}.so"
    problems = []
    for folder in _caches():
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.stat().st_uid != os.getuid():
                raise PermissionError(f"{folder} belongs to another user")
            if not (folder / name).exists():
                _build_once(folder / name)
        except OSError as error:
            problems.append(str(error))
        else:
            return folder / name
    raise SimulatorError(f"no folder to compile into ({'; '.join(problems)}); set XDG_CACHE_HOME")


def _caches() -> list[Path]:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(home, "mpsshim"), Path(tempfile.gettempdir(), f"mpsshim-cache-{os.getuid()}")]


def _build_once(target: Path) -> None:
    """Of several processes that start together, one compiles and the others wait for it."""
    import fcntl

    with open(target.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():
            return
        partial = target.with_suffix(f".{os.getpid()}.part")
        command = _command(partial)
        with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr may be closed
            sys.stderr.write(
                f"mpsshim: compiling the simulated device for torch {torch.__version__} "
                "(once; about half a minute)\n"
            )
            sys.stderr.flush()
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise SimulatorError(
                    f"the C++ compiler {command[0]} failed:\n{done.stderr[-2000:]}"
                )
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _command(output: Path) -> list[str]:
    wanted = [os.environ["CXX"]] if os.environ.get("CXX", "").strip() else ["c++", "g++", "clang++"]
    compiler = next((words for words in map(shlex.split, wanted) if shutil.which(words[0])), None)
    if compiler is None:
        raise SimulatorError(
            f"it needs a C++ compiler, and found no {' or '.join(wanted)}; "
            "install one (such as `apt-get install g++`) or name it in CXX"
        )
    include = _torch_folder("include", "ATen")
    allocator = include / "c10/core/CachingDeviceAllocator.h"
    has_device_allocator = allocator.exists() and "C10_API DeviceAllocator" in allocator.read_text()
    return [
        *compiler,
        *("-std=c++20", "-O1", "-shared", "-fPIC", "-w"),
        f"-DSIM_DEVICE_ALLOCATOR={int(has_device_allocator)}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}",
        f"-I{include}",
        str(SOURCE),
        f"-L{_torch_folder('lib', 'libtorch_cpu.so')}",
        *("-lc10", "-ltorch_cpu", "-o", str(output)),
    ]


def _torch_folder(name: str, holding: str) -> Path:
    """A wheel keeps headers and libraries in the package, conda in the environment's prefix."""
    for folder in (TORCH / name, Path(sys.prefix, name), Path(sys.base_prefix, name)):
        if (folder / holding).exists():
            return folder
    raise SimulatorError(f"this torch has no {name}/{holding} to compile against")
