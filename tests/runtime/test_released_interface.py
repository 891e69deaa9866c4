"""Programs written against release 0.1.0, or commit dcf9e6e, keep working.

Add to this file; do not adapt it.
"""

import importlib.metadata
import json
import os

import pytest
import torch
from helpers import ROOT, SIMULATED, command, run, script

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
    from mpsshim.cli.command import _parser

    with pytest.raises(SystemExit) as stop:
        _parser().parse_args(words)
    assert stop.value.code == 0 and "mpsshim" in capsys.readouterr().out


def test_pytest_flags(pytestconfig):
    assert pytestconfig.getoption("--mps-simulate") is pytestconfig.getoption("--mps-shim") is False


@pytest.mark.slow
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


# What dcf9e6e added.

CHECKPOINT = ROOT / "tests/runtime/released/dcf9e6e.pt"  # see make_checkpoint.py beside it
FINE = torch.tensor([1 + 2**-40, 1e-300, -3.0], dtype=torch.float64)
SAVED = {
    "float64": FINE,
    "view": FINE[1:],
    "complex128": FINE * 1j,
    "parameter": FINE,
    "sparse": torch.diag(FINE).to_sparse(),
    "float32": torch.tensor([0.5, 2.0]),
    "cpu": FINE,
}


def test_names_of_dcf9e6e():
    patches = """torch_float64 sparse processes distributed gpu_use kornia botorch gpytorch mace pot
        torchdiffeq heal"""
    variables = {"MPSSHIM", "MPSSHIM_FLOAT64", "MPSSHIM_CONTIGUOUS_OPS"}
    simulator = "NEWEST_MACOS SimulatedAbort array_limit device_was_created surviving_aborts"
    assert {"Edits", "float64"} <= set(mpsshim.__all__)
    assert set(patches.split()) <= set(mpsshim.status())
    assert variables <= {variable.name for variable in settings.VARIABLES}
    assert {"Event", "clear", "record", "snapshot"} <= set(dir(mpsshim.events))
    assert set(simulator.split()) <= set(dir(mpsshim.simulator))
    assert {"events", "summary", "to_dict", "_repr_html_"} <= set(dir(mpsshim.report()))
    patch = mpsshim.Patch(*"abcd", "", "auto", "", "==1.*", "on-pypi", True)
    assert (patch.tested, patch.distribution, patch.serves_cuda) == ("==1.*", "on-pypi", True)


@pytest.mark.slow
def test_the_flags_of_dcf9e6e_with_a_module(tmp_path):
    code = """
        import mpsshim, torch
        print(torch.ones(1, dtype=torch.float64).to("mps").dtype, mpsshim.status()["heal"].state)
    """
    script(tmp_path / "program.py", code)
    done = command(
        "-m", "mpsshim", "run", "--float64", "exact", "--heal", "-m", "program", cwd=tmp_path
    )
    assert done.stdout == "torch.float64 applied\n"


@pytest.mark.slow
def test_a_third_party_patch_of_dcf9e6e_is_wholly_off_inside_disabled(tmp_path):
    script(tmp_path / "lib-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: lib\nVersion: 1")
    script(tmp_path / "lib-1.dist-info/entry_points.txt", "[mpsshim.patches]\nlib = lib_mps:PATCH")
    script(tmp_path / "lib.py", "limit, table, hooks = 0, {}, []\ndef double(x): return 2 * x")
    script(
        tmp_path / "lib_mps/__init__.py",
        """
        from mpsshim import Patch
        PATCH = Patch("lib", "adds one", code="lib_mps.patch", target="lib", tested="==1.*")
        """,
    )
    script(
        tmp_path / "lib_mps/patch.py",
        """
        import lib

        def unneeded():
            return None

        def apply(edits):
            def plus_one(original, x):
                edits.record("workaround", "added one", nbytes=4)
                return original(x) + 1

            def fails(part):
                part.set(lib, "limit", -1)
                raise KeyError("gone")

            edits.wrap(lib, "double", plus_one)
            edits.optional("limits", lambda part: part.set(lib, "limit", 5))
            edits.optional("extras", fails)
            edits.lose("speed", "too old")
            assert edits.lost_parts() == ["extras (KeyError: 'gone')", "speed (too old)"]
            edits.put(lib.table, "key", 1)
            lib.hooks.append("hook")
            edits.on_undo(lib.hooks.pop)
        """,
    )
    code = """
        import torch, lib
        from lib import double
        import mpsshim

        def show():
            print(double(1), lib.limit, lib.table, lib.hooks, mpsshim.status()["lib"].state)

        show()
        with mpsshim.disabled():
            show()
        show()
        assert "without speed (too old)" in mpsshim.status()["lib"].reason
        assert {(e.patch, e.what) for e in mpsshim.report().events} == {("lib", "added one")}
    """
    on = "3 5 {'key': 1} ['hook'] applied"
    assert run(code, cwd=tmp_path).stdout.splitlines() == [on, "2 0 {} [] disabled", on]


def assert_is_as_saved(loaded):
    assert loaded.keys() == SAVED.keys()
    assert isinstance(loaded["parameter"], torch.nn.Parameter) and loaded["parameter"].requires_grad
    for name, t in loaded.items():
        torch.testing.assert_close(t.detach().cpu(), SAVED[name], rtol=0, atol=0)


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.usefixtures("exact")
def test_a_checkpoint_of_dcf9e6e_loads_whole(weights_only):
    loaded = torch.load(CHECKPOINT, weights_only=weights_only)
    assert_is_as_saved(loaded)
    assert [name for name, t in loaded.items() if t.device.type != "mps"] == ["cpu"]
    loaded["parameter"].mul(loaded["float64"]).sum().backward()
    assert loaded["parameter"].grad.tolist() == FINE.tolist()
    loaded["view"].zero_()
    assert loaded["float64"].tolist() == [FINE[0], 0, 0]


@pytest.mark.slow
def test_a_checkpoint_of_dcf9e6e_is_a_plain_torch_file(tmp_path):
    code = f"""
        import sys, torch
        loaded = torch.load({str(CHECKPOINT)!r}, map_location="cpu", weights_only=False)
        assert "mpsshim" not in sys.modules
        torch.save(loaded, "again.pt")
    """
    run(code, cwd=tmp_path, MPSSHIM_SIMULATE=None)
    assert_is_as_saved(torch.load(tmp_path / "again.pt", map_location="cpu", weights_only=False))
