"""Programs written against release 0.1.0 keep working. Add to this file; do not adapt it."""

import importlib.metadata
import json
import os

import pytest
from helpers import SIMULATED, command, script

import mpsshim
from mpsshim.base import settings

PUBLIC = "Patch PrecisionWarning State StrictError __version__ disable disabled enable float64_on_cpu report status"
PATCHES = """narrow_float64 module_to missing_ops kernel_limits kernel_bugs torch_api grad_scaler nflows
    neuralprocesses deepsensor device_align cuda verify"""
VARIABLES = "STRICT LOG REPORT CPU_OPS SIMULATE SIMULATE_MACOS VERIFY_DIR"
# One event of a format-1 report, as that release wrote it for the program below.
STORED_EVENT = {
    "patch": "narrow_float64",
    "kind": "narrowed",
    "origin": "data",
    "advice": None,
    "names": [],
    "count": 1,
    "bytes": 32,
    "seconds": 0.0,
}


def test_names():
    assert set(PUBLIC.split()) <= set(mpsshim.__all__) <= set(dir(mpsshim))
    assert set(PATCHES.split()) <= set(mpsshim.status())
    assert {f"MPSSHIM_{v}" for v in VARIABLES.split()} <= {v.name for v in settings.VARIABLES}
    assert {"pending", "applied", "not_needed", "disabled", "failed"} <= set(
        map(str, mpsshim.State)
    )
    assert callable(mpsshim.load_ipython_extension) and callable(mpsshim.unload_ipython_extension)
    name, state, reason = record = mpsshim.status()["module_to"]
    assert (record.name, record.state, record.reason) == (name, state, reason)


def test_patch_takes_its_fields_by_position():
    fields = ("name", "summary", "code", "target", "versions", "default", "errors")
    patch = mpsshim.Patch(*fields)
    assert tuple(getattr(patch, field) for field in fields) == fields


@pytest.mark.simulator
def test_the_simulator_under_its_first_name():
    import torch

    from mpsshim import simulator
    from mpsshim.simulator import SimulatorError, convolution_limit, counts, fault, start

    start()
    assert mpsshim.simulator is simulator and simulator.is_running()
    assert issubclass(SimulatorError, Exception)
    before, ones = counts(), torch.ones(1, 1, dtype=torch.int64, device="mps")
    with convolution_limit(100), fault("integer_linear"), pytest.raises(RuntimeError):
        torch.nn.functional.linear(ones, ones)
    assert counts().keys() == before.keys() and counts() != before


def test_entry_points():
    points = {p.group: p for p in importlib.metadata.distribution("mpsshim").entry_points}
    assert points["console_scripts"].name == points["pytest11"].name == "mpsshim"
    assert callable(points["console_scripts"].load()) and points["pytest11"].load().pytest_addoption


@pytest.mark.parametrize(
    "words", [["--version"], ["list", "-h"], ["demo", "-h"], ["doctor", "--json", "-h"]]
)
def test_subcommands(words, capsys):
    from mpsshim.cli import _parser

    with pytest.raises(SystemExit) as stop:
        _parser().parse_args(words)
    assert stop.value.code == 0 and "mpsshim" in capsys.readouterr().out


def test_pytest_flags(pytestconfig):
    assert pytestconfig.getoption("--mps-simulate") is pytestconfig.getoption("--mps-shim") is False


def test_a_third_party_patch_run_by_the_command_and_its_report(tmp_path):
    script(tmp_path / "old-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: old\nVersion: 1")
    script(tmp_path / "old-1.dist-info/entry_points.txt", "[mpsshim.patches]\nold = old_mps:PATCH")
    script(tmp_path / "old.py", "limit = 0\ndef double(x): return 2 * x")
    script(
        tmp_path / "old_mps/__init__.py",
        """
        from mpsshim import Patch
        PATCH = Patch("old", "adds one", "old_mps.patch", "old", ">=1", "off", "too small")
        """,
    )
    script(
        tmp_path / "old_mps/patch.py",
        """
        import old
        from mpsshim import events

        def plus_one(original, *args, **kwargs):
            events.record("old", "workaround", "added one", nbytes=4, seconds=0.5, name="x", advice="no")
            return original(*args, **kwargs) + 1

        def apply(edits):
            assert (edits.name, edits.forced, edits.late) == ("old", True, False)
            edits.wrap(old, "double", plus_one)
            edits.wrap_if_present(old, "absent", plus_one)
            edits.wrap_if_present(None, "absent", plus_one)
            inner = edits.nested("inner")
            inner.set(old, "limit", 5)
            inner.undo()
            edits.when_imported("this", lambda module: edits.set(old, "limit", old.limit + 1))
            edits.on_undo(lambda: print("undone"))
        """,
    )
    program = script(
        tmp_path / "program.py",
        """
        import torch, mpsshim, old, this
        torch.ones(4, dtype=torch.float64).to("mps")
        print(old.double(1), old.limit, mpsshim.events.record.__name__)
        mpsshim.disable("old")
        print(old.double(1), old.limit)
        """,
    )
    flags = ["--strict", "--verify", "--enable", "old", "--disable", "torch_api"]
    flags += ["--report", tmp_path / "report.json", *["--simulate"] * SIMULATED]
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = command("-m", "mpsshim", "run", *flags, program, PYTHONPATH=path, MPSSHIM_SIMULATE=None)
    assert done.stdout.splitlines()[-3:] == ["3 1 record", "undone", "2 0"]

    report = json.loads((tmp_path / "report.json").read_text())
    assert {"format_version", "versions", "simulated", "patches", "events"} <= set(report)
    assert (report["format_version"], report["simulated"]) == (1, SIMULATED)
    assert set(report["versions"]) == {"mpsshim", "python", "torch", "macos", "old"}
    assert report["patches"]["torch_api"] == {
        "state": "disabled",
        "reason": "MPSSHIM_TORCH_API=off",
    }
    assert report["patches"]["verify"]["state"] == "applied"
    added, narrowed = report["events"]
    line = f"{program}:2"
    assert narrowed.items() >= (STORED_EVENT | {"site": line, "user_site": line}).items()
    assert "float64" in narrowed["what"]
    assert [added[key] for key in ("what", "names", "bytes", "advice")] == [
        "added one",
        ["x"],
        4,
        "no",
    ]
