"""The tests run on real MPS where there is one, and on the simulator elsewhere."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

for name in [name for name in os.environ if name.startswith("MPSSHIM")]:
    del os.environ[name]
os.environ.pop("PYTORCH_ENABLE_MPS_FALLBACK", None)
os.environ.update(OMP_NUM_THREADS="1", MPSSHIM_LOG="quiet")
# Once one test had imported such a library, it would choose exact float64 for all the later ones.
for name in ("BOTORCH", "GPYTORCH", "MACE", "POT", "TORCHDIFFEQ"):
    os.environ[f"MPSSHIM_{name}"] = "off"
if sys.platform != "darwin":
    os.environ["MPSSHIM_SIMULATE"] = "1"

import hypothesis  # noqa: E402
import torch  # noqa: E402
from helpers import ROOT, clean_environment  # noqa: E402

import mpsshim  # noqa: E402
from mpsshim.recording import events  # noqa: E402

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run the longest tests too")


def pytest_configure():
    if not torch.backends.mps.is_available():
        raise pytest.UsageError("there is no mps device, real or simulated")


def pytest_generate_tests(metafunc):
    """With --exhaustive, the tests of `exact` and `sparse` run under `heal` and `verify` as well."""
    is_wanted = metafunc.module.__name__.startswith(("test_exact", "test_sparse"))
    is_wanted &= not metafunc.definition.get_closest_marker("unchecked")
    if is_wanted and metafunc.config.getoption("--exhaustive"):
        metafunc.parametrize("fresh_start", [None, "heal", "verify"], indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulator") and sys.platform == "darwin":
        pytest.skip("needs the simulated device")


@pytest.fixture(autouse=True)
def fresh_start(request):
    """Each test starts with every patch off, no events and a fixed seed."""
    mpsshim.disable()
    if checker := getattr(request, "param", None):
        request.getfixturevalue("monkeypatch").setenv(f"MPSSHIM_{checker.upper()}", "1")
        mpsshim.enable(checker)
    events.clear()
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)  # importing MACE sets it
    mpsshim.disable()
    os.environ.pop("MPSSHIM_EXACT_FOR", None)


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    """Makes an environment that borrows this one's libraries and has its own mpsshim, or none."""

    def make(how):
        home = tmp_path_factory.mktemp(how)
        venv.create(home / "env", symlinks=True)
        python = str(home / "env/bin/python")
        packages = next(home.glob("env/lib/python*/site-packages"))
        borrowed = home / "borrowed/site-packages"
        borrowed.mkdir(parents=True)
        for entry in os.scandir(sysconfig.get_path("purelib")):
            if "mpsshim" not in entry.name:
                (borrowed / entry.name).symlink_to(entry.path)
        (packages / "borrowed.pth").write_text(f"{borrowed}\n")
        if how == "absent":
            return python
        source = home / "source"
        shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "tests", "__pycache__"))

        def call(*command):
            subprocess.run(command, cwd=source, env=clean_environment(), check=True)

        pip = (python, "-m", "pip", "-q", "--disable-pip-version-check")
        offline = ("--no-deps", "--no-build-isolation", "--no-index")
        target = ["-e", str(source)]
        if how == "wheel":
            call(*pip, "wheel", *offline, "-w", str(home), ".")
            target = [str(next(home.glob("mpsshim-*-py3-none-any.whl")))]
        elif how == "git":
            identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
            for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
                call("git", *command)
            target = [f"git+{source.as_uri()}"]
        call(*pip, "install", *offline, *target)
        if how != "editable":
            shutil.rmtree(source)
        return python

    return make


@pytest.fixture(scope="session")
def wheel_python(install):
    return install("wheel")


@pytest.fixture
def exact(monkeypatch):
    """The default patches, with float64 kept exact."""
    monkeypatch.setenv("MPSSHIM_FLOAT64", "exact")
    mpsshim.enable()
