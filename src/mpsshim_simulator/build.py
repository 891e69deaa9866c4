"""Compile the C++ in `csrc/` against the installed torch, once, into a cache."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from _mpsshim_env import say

from .errors import SimulatorError

SOURCES = Path(__file__).with_name("csrc")
TORCH_FOLDER = Path(torch.__file__).parent
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def library() -> Path:
    """The compiled device, built now unless a cache has an intact copy."""
    name = library_name()
    problems = []
    for folder in _caches():
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.stat().st_uid != os.getuid():
                raise PermissionError(f"{folder} belongs to another user")
            if not _is_intact(folder / name):
                _build_once(folder / name)
        except OSError as error:
            problems.append(str(error))
        else:
            return folder / name
    raise SimulatorError(f"no folder to compile into ({'; '.join(problems)}); set XDG_CACHE_HOME")


def library_name() -> str:
    """The library's file name, which changes with any source file and with the build of torch."""
    torch_library = _torch_folder("lib", "libtorch_cpu.so") / "libtorch_cpu.so"
    inputs = (
        str(torch.__version__),
        torch.version.git_version,
        torch._C._GLIBCXX_USE_CXX11_ABI,
        torch_library.stat().st_size,
        [(path.name, path.read_bytes()) for path in _source_files()],
    )
    return f"device-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"


def _source_files() -> list[Path]:
    return sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")])


def _append_checksum(path: Path) -> None:
    """End a library with its own SHA-256. The dynamic loader ignores trailing bytes."""
    content = path.read_bytes()
    path.write_bytes(content + hashlib.sha256(content).digest())


def _is_intact(path: Path) -> bool:
    """Whether a library exists and matches its checksum. Loading a damaged one can crash Python."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_SIZE]).digest() == content[-_CHECKSUM_SIZE:]


def _caches() -> list[Path]:
    """The folders to try, in order."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(home, "mpsshim"), Path(tempfile.gettempdir(), f"mpsshim-cache-{os.getuid()}")]


def _build_once(target: Path) -> None:
    """Compile the library. Of processes that start together, one does so and the others wait."""
    import fcntl

    with open(target.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _is_intact(target):
            return
        partial = target.with_suffix(f".{os.getpid()}.part")
        command = _command(partial)
        reason = "the cached copy is damaged" if target.exists() else "once"
        say(
            f"mpsshim: compiling the simulated device for torch {torch.__version__} "
            f"({reason}; about half a minute)"
        )
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise SimulatorError(
                    f"the C++ compiler {command[0]} failed:\n{done.stderr[-2000:]}"
                )
            _append_checksum(partial)
            partial.replace(target)  # atomic, and safe for processes that have the old file loaded
        finally:
            partial.unlink(missing_ok=True)


def _command(output: Path) -> list[str]:
    """The compiler's command line."""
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
        str(SOURCES / "device.cpp"),
        f"-L{_torch_folder('lib', 'libtorch_cpu.so')}",
        *("-lc10", "-ltorch_cpu", "-o", str(output)),
    ]


def _torch_folder(name: str, holding: str) -> Path:
    """Find torch's `include` or `lib`: in the package (a wheel) or in the prefix (conda)."""
    for folder in (TORCH_FOLDER / name, Path(sys.prefix, name), Path(sys.base_prefix, name)):
        if (folder / holding).exists():
            return folder
    raise SimulatorError(f"this torch has no {name}/{holding} to compile against")
