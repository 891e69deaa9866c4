"""The project's tasks. `nox --list` names them, and CONTRIBUTING.md explains them.

The sessions keep their environments in `.venv*` rather than in nox's own folders, so that the tests,
the linters and an editor share one copy of torch, and `--torch` can name any release.
"""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["tests"]

# The oldest and the newest are the limits that the README claims.
TORCH_RELEASES = ("2.4.1", "2.5.1", "2.7.1", "2.9.1", "2.13.0", "2.16.0")
WITH_THEIR_TESTS = ("2.5.1", "2.7.1")  # conda-forge's packages of these carry PyTorch's tests
WITH_TORCH_SCATTER = "2.7.1"  # conda-forge has built it for this release; PyPI has only its source

MAIN = Path(".venv")
PINNED = "constraints/pinned.txt"
ANY_TORCH = "constraints/any-torch.txt"
WITHOUT_TORCH = "constraints/exclude-torch.txt"
UV = (sys.executable, "-m", "uv")


@nox.session
def tests(session: nox.Session) -> None:
    """Test on the pinned torch with the real libraries, or with `-- --torch VERSION` on that one."""
    match session.posargs:
        case ["--torch", release, *arguments] if release[:1].isdigit():
            _pytest(session, _release_environment(session, release), arguments)
        case ["--torch", *_]:
            session.error("--torch needs a version, such as 2.5.1")
        case arguments:
            _pytest(session, _main_environment(session), arguments)


@nox.session
@nox.parametrize("torch", TORCH_RELEASES, ids=TORCH_RELEASES)
def matrix(session: nox.Session, torch: str) -> None:
    """Run the tests that need only torch and nflows."""
    _pytest(session, _release_environment(session, torch), session.posargs)


@nox.session
@nox.parametrize("torch", WITH_THEIR_TESTS, ids=WITH_THEIR_TESTS)
def pytorch_tests(session: nox.Session, torch: str) -> None:
    """Fetch PyTorch's test_mps.py, and run it on the simulator without and with the shim."""
    python = _release_environment(session, torch)
    if not any(python.parents[1].glob("conda-meta/pytorch-*.json")):
        session.error("this needs conda-forge's torch: Linux, micromamba, and PYTHON unset")
    session.run(python, "scripts/pytorch_tests.py")


@nox.session
def lint(session: nox.Session) -> None:
    """Check the style, the types and the import rules."""
    python = _main_environment(session)
    session.run(python, "-m", "ruff", "check")
    session.run(python, "-m", "ruff", "format", "--check")
    session.run(python, "-m", "mypy")
    if not (MAIN / "bin/lint-imports").exists():
        session.error(f"import-linter needs Python 3.11: delete {MAIN}, and name one in PYTHON")
    session.run(MAIN / "bin/lint-imports")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/, and fail on any warning."""
    python = _virtual_environment(session, Path(".venv-docs"))
    _install(session, python, "-c", PINNED, "--group", "docs")
    session.run(python, "-m", "mkdocs", "build", "--strict", *session.posargs)


@nox.session
def demo(session: nox.Session) -> None:
    """Train a model that fails without the shim."""
    python = _virtual_environment(session, Path(".venv-demo"))
    _install_torch(session, python, "-c", PINNED, "torch")
    _install_checkout(session, python, "-c", PINNED, "-e", ".", "numpy")
    session.run(python.with_name("mpsshim"), "demo", *session.posargs)


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Measure what the shim costs; name sections after `--`."""
    session.run(_main_environment(session), "benchmarks/run.py", *session.posargs)


@nox.session
def lock(session: nox.Session) -> None:
    """Write constraints/. Pins stay unless `-- --upgrade` or `-- -P NAME` frees them."""

    def compile_to(output: str, *sources: str) -> None:
        session.run(
            *(*UV, "pip", "compile", *sources, "--output-file", output, *session.posargs),
            *("--universal", "--python-version", "3.10", "--no-annotate", "--quiet"),
            *("--custom-compile-command", "nox -s lock"),
        )

    project = ("pyproject.toml", "--extra", "test")
    compile_to(PINNED, *project, "--group", "libraries", "--group", "lint", "--group", "docs")
    # Releases of torch disagree about their own dependencies, setuptools among them.
    leave_to_torch = ("--excludes", WITHOUT_TORCH, "--no-emit-package", "setuptools")
    compile_to(ANY_TORCH, *project, "--group", "test", "-c", PINNED, *leave_to_torch)
    compile_to("constraints/nox.txt", "--group", "nox")


def _main_environment(session: nox.Session) -> Path:
    """The pinned torch, the real libraries and the linters."""
    python = _virtual_environment(session, MAIN)
    _install_torch(session, python, "-c", PINNED, "torch")
    groups = ("--group", "libraries", "--group", "lint")
    _install_checkout(session, python, "-c", PINNED, "-e", ".[test]", *groups)
    return python


def _release_environment(session: nox.Session, release: str) -> Path:
    """One release of torch, with nflows as the only real library."""
    folder = Path(f".venv-torch-{release}")
    # On Linux, PyPI's torch brings gigabytes of CUDA; conda-forge has CPU builds of many releases.
    can_use_conda = sys.platform == "linux" and shutil.which("micromamba")
    if can_use_conda and not folder.exists() and not os.environ.get("PYTHON"):
        try:
            session.run(
                *("micromamba", "create", "--yes", "--prefix", folder.resolve()),
                *("--channel", "conda-forge", "python=3.10", "pip", f"pytorch={release}=cpu*"),
                *(["pytorch_scatter"] if release == WITH_TORCH_SCATTER else []),
                silent=True,  # nox prints the output of a command that fails
            )
        except nox.command.CommandFailed:
            session.warn(f"micromamba could not install torch {release}, so pip will")
            shutil.rmtree(folder, ignore_errors=True)
    python = _virtual_environment(session, folder)
    if not any(folder.glob("conda-meta/pytorch-*.json")):
        _install_torch(session, python, f"torch=={release}")
    _install_checkout(session, python, "-c", ANY_TORCH, "-e", ".[test]", "--group", "test")
    return python


def _virtual_environment(session: nox.Session, folder: Path) -> Path:
    """The interpreter of an environment, which is made if need be. The tests use its pip."""
    if not (folder / "bin/pip").exists() or not (folder / "bin/python").exists():
        session.run(os.environ.get("PYTHON") or sys.executable, "-m", "venv", folder)
    return folder / "bin/python"


def _install_torch(session: nox.Session, python: Path, *arguments: str) -> None:
    """Install torch with pip, whose configuration is where people choose a build of it."""
    session.run(python, "-m", "pip", "install", *arguments, silent=True)


def _install_checkout(session: nox.Session, python: Path, *arguments: str) -> None:
    """Install the checkout and its dependencies, around the torch that is already there."""
    _install(session, python, "--excludes", WITHOUT_TORCH, *arguments)
    session.run(python, "-m", "compileall", "-q", "src")


def _install(session: nox.Session, python: Path, *arguments: str) -> None:
    """Install with uv, which takes only a moment when nothing has changed."""
    # Hundreds of tests start an interpreter. With PYTHONDONTWRITEBYTECODE set, each would compile
    # whatever has no bytecode yet.
    options = ("--python", python, "--compile-bytecode", "--quiet")
    session.run(*UV, "pip", "install", *options, *arguments)


def _pytest(session: nox.Session, python: Path, arguments: Sequence[str]) -> None:
    session.run(python, "-m", "pytest", "-n", "auto", "--maxprocesses", "4", *arguments)
