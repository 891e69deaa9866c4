"""Compiling the device, and the cache of compiled libraries."""

import concurrent.futures
import shlex
import shutil
import sys

import pytest
from helpers import run, script

from mpsshim_simulator import build

pytestmark = pytest.mark.simulator
AVAILABLE = "import torch; print(torch.backends.mps.is_available())"

DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:20_000],
    "one byte short": lambda content: content[:-1],
    "zeroed block": lambda content: content[:8192] + bytes(4096) + content[12288:],
    "one bit": lambda content: content[:9000] + bytes([content[9000] ^ 1]) + content[9001:],
}


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The library in a cache of its own. Compiling is slow, so CXX copies the real one instead."""
    real = build.library()
    code = f"import shutil, sys, time; time.sleep(0.2); shutil.copy({str(real)!r}, sys.argv[-1])"
    compiler = script(tmp_path / "compiler.py", code)
    monkeypatch.setenv("CXX", shlex.join([sys.executable, "-I", "-S", str(compiler)]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return build.library()


def start_together(**variables):
    """Import torch in three processes at once, and return how many of them compiled."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: run(AVAILABLE, **variables), range(3)))
    assert [done.stdout for done in runs] == ["True\n"] * 3
    return sum("compiling" in done.stderr for done in runs)


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_library_is_rebuilt_once(damage, cached, capsys):
    intact = cached.read_bytes()
    cached.write_bytes(DAMAGE[damage](intact))
    assert [build.library().read_bytes() == intact for _ in range(2)] == [True, True]
    assert capsys.readouterr().err.count("damaged") == 1


@pytest.mark.slow
def test_processes_that_find_a_truncated_library_together_rebuild_it_once(cached):
    cached.write_bytes(DAMAGE["truncated"](cached.read_bytes()))
    assert start_together() == 1


@pytest.mark.slow
@pytest.mark.installation
def test_processes_that_start_together_compile_once(tmp_path):
    assert start_together(XDG_CACHE_HOME=tmp_path) == 1


def test_no_compiler_gets_a_clear_message(tmp_path):
    done = run(AVAILABLE, XDG_CACHE_HOME=tmp_path, CXX="no-such-compiler")
    assert done.stdout == "False\n" and "needs a C++ compiler" in done.stderr


def test_a_change_to_any_source_file_renames_the_library(tmp_path, monkeypatch):
    names = {build.library_name()}
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "csrc"))
    assert build.library_name() in names
    sources = list(build.SOURCES.iterdir())
    for path in sources:
        path.write_text(path.read_text() + "\n")
        names.add(build.library_name())
    assert len(names) == len(sources) + 1
