import argparse
import json
import re
import signal
from pathlib import Path

import pytest
from helpers import ROOT, SIMULATED, TORCH, command, script

from mpsshim.base import settings
from mpsshim.cli import doctor, upgrades
from mpsshim.patches import BUILT_IN

WHO = "import sys; print(__name__, sys.argv, sys.path[0]); sys.exit(4)"


def cli(*words, **options):
    return command("-m", "mpsshim", *words, **options)


@pytest.mark.parametrize("program", [["folder/who.py"], ["-m", "folder.who"]])
def test_run_behaves_as_python_does(program, tmp_path):
    script(tmp_path / "folder/who.py", WHO)
    words, options = [*program, "--verify", "a b", "-m", "--", "x"], {"status": 4, "cwd": tmp_path}
    assert cli("run", *words, **options).stdout == command(*words, **options).stdout


def test_run_dies_of_the_scripts_signal(tmp_path):
    path = script(tmp_path / "dies.py", "import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    assert cli("run", path, status=None).returncode == -signal.SIGTERM


@pytest.mark.slow
def test_run_flags(tmp_path):
    code = """
        import torch
        torch.ones(1).double().cuda()
        torch.tensor([1e300], dtype=torch.float64).cuda()
    """
    flags = ["--strict", "--verify", "--enable", "cuda", "--disable", "nflows,module_to"]
    flags += ["--report", tmp_path / "r.json", *["--simulate"] * SIMULATED]
    done = cli("run", *flags, script(tmp_path / "s.py", code), status=1, MPSSHIM_SIMULATE=None)
    states = {
        n: p["state"] for n, p in json.loads((tmp_path / "r.json").read_text())["patches"].items()
    }
    assert "StrictError" in done.stderr
    assert [states[n] for n in ("cuda", "verify", "module_to")] == [
        "applied",
        "applied",
        "disabled",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["--enable", "cdua", "x.py"], "did you mean cuda?"),
        (["--enable", "cuda", "--disable", "cuda", "x.py"], "both"),
        (["analysis.ipynb"], "a notebook is not a script"),
        (["absent.py"], "No such file"),
    ],
)
def test_run_refuses_clearly(words, message):
    assert message in cli("run", *words, status=2).stderr


def assert_fits_80_columns(text):
    assert [line for line in text.splitlines() if len(line) > 80] == []


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.mark.parametrize("words", [[], ["run"], ["list"], ["doctor"], ["demo"]])
def test_help(words):
    text = cli(*words, "--help").stdout
    assert_fits_80_columns(text)
    assert text.startswith(" ".join(["usage: mpsshim", *words]))


@pytest.mark.slow
def test_list(tmp_path):
    text = cli("list", MPSSHIM_CUDA="yes", MPSSHIM_REPORT="r.json", cwd=tmp_path).stdout
    assert_fits_80_columns(text)
    entries = re.split(r"\n+(?=\S)", text)
    rows = {entry.split()[0]: " ".join(entry.split()) for entry in entries}
    assert {p.name for p in BUILT_IN} | {
        v.name for v in settings.VARIABLES if v.is_for_users
    } <= set(rows)
    assert (
        " on " in rows["cuda"]
        and (" yes " if TORCH < 8 else "only torch<2.8") in rows["grad_scaler"]
    )
    assert not (tmp_path / "r.json").exists()


@pytest.mark.slow
def test_demo():
    without, _, with_shim = cli("demo", MPSSHIM_SIMULATE=None).stdout.partition("MPSSHIM=1")
    assert "Cannot convert a MPS Tensor" in without and ("simulated" in without) == SIMULATED
    assert "on mps:0" in with_shim and "  converged" in with_shim


@pytest.mark.slow
def test_doctor_shows_each_probe_failing_and_then_passing(request, monkeypatch, capsys):
    if not request.config.getoption("--exhaustive"):  # test_contract.py runs every library's probe
        monkeypatch.setattr(doctor, "is_installed", lambda p: p.package in ("torch", "nflows"))
    assert doctor.main(argparse.Namespace(json=True)) == 0
    findings = json.loads(capsys.readouterr().out)
    monkeypatch.setattr(doctor, "examine", lambda: findings)
    doctor.main(argparse.Namespace(json=False))
    text = capsys.readouterr().out
    assert_fits_80_columns(text)
    assert "float64_promotion" in text.partition("Faults of")[2] and "Nothing is broken" in text
    assert "quit unexpectedly" in text.partition("This computer")[0]
    assert ("What an upgrade would cure" in text) == bool(findings["upgrades"]) == (TORCH < 16)
    assert findings["activates"] and findings["problems"] == []
    for probe in findings["probes"]:
        needed = probe["patch"] != "grad_scaler" or TORCH < 8
        if probe["verdict"] != "not installed" and (SIMULATED or probe["patch"] != "kernel_bugs"):
            assert (probe["without_patch"] != "passes", probe["with_patch"]) == (needed, "passes")
    assert len(findings["assumptions"]) > 30
    assert not SIMULATED or all(assumption["holds"] for assumption in findings["assumptions"])


def test_each_fault_stands_under_the_first_upgrade_that_cures_it():
    cures = upgrades.cures((2, 13), (26, 2))
    assert list(cures) == ["torch 2.14", "torch 2.15", "torch 2.16"]
    assert "an LSTM's backward ignores the dropout between its layers" in cures["torch 2.14"]
    assert "two threads at once can crash" in cures["torch 2.15"]
    assert not [fault for faults in cures.values() for fault in faults if "32767" in fault]
    assert upgrades.cures((2, 16), (26, 2)) == {"macOS 26.3": ["3-D convolution is wrong"]}
    assert upgrades.cures((2, 16), (27, 0)) == {}


@pytest.mark.slow
def test_a_native_abort_is_a_finding(tmp_path, monkeypatch):
    script(
        tmp_path / "extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1"
    )
    script(
        tmp_path / "extra-1.dist-info/entry_points.txt", "[mpsshim.patches]\naborts = extra:patch"
    )
    code = """
        import os, mpsshim
        patch = mpsshim.Patch("aborts", "", code="extra")
        def apply(edits): pass
        def probe(): os.abort()
    """
    script(tmp_path / "extra.py", code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = doctor._probe(doctor.Patch("aborts", "", code="extra"))
    assert result["verdict"] == "broken" and "SIGABRT" in result["with_patch"]


@pytest.mark.slow
@pytest.mark.simulator
@pytest.mark.installation
def test_a_missing_pth_and_a_shadowed_sitecustomize(install, tmp_path):
    python = install("wheel")
    packages = next(Path(python).parents[1].glob("lib/python*/site-packages"))
    (packages / "mpsshim.pth").unlink()
    script(
        packages / "sitecustomize.py", (ROOT / "sitecustomize_example/sitecustomize.py").read_text()
    )
    script(tmp_path / "other/sitecustomize.py", "")
    options = {"python": python, "PYTHONPATH": tmp_path / "other", "cwd": tmp_path}
    text = cli("doctor", status=1, MPSSHIM_SIMULATE=None, **options).stdout
    text = " ".join(text.split())
    assert "mpsshim.pth is missing" in text and "is shadowed by" in text
    path = script(tmp_path / "s.py", f"import torch; torch.ones(1).double().to('mps'); {WHO}")
    done = cli("run", path, "x", status=4, **options)
    assert done.stdout == f"__main__ {[str(path), 'x']} {tmp_path}\n"
