import json
import sys

import pytest
import torch
from helpers import SIMULATED, f64, mps, recorded, run, script

import mpsshim

NARROW = "torch.ones(1, dtype=torch.float64).to('mps')"


def test_one_entry_a_call_site_with_the_costliest_first():
    mpsshim.enable()
    for _ in range(100):
        f64(1).to("mps")
        mps(*[1.0] * 50).double()
    torch.special.ndtri(mps(0.5))
    trip, asked, data = recorded()
    assert (trip.kind, trip.count) == ("cpu", 1) and trip.seconds > 0
    assert (asked.origin, asked.count, asked.bytes) == ("requested", 100, 40_000)
    assert (data.origin, data.count, data.bytes) == ("data", 100, 800)
    assert "asked for by the code" in str(mpsshim.report())


def test_the_librarys_line_and_the_users(tmp_path, monkeypatch):
    library = script(
        tmp_path / "site-packages/some_library.py", "def widen(x):\n    return x.double()"
    )
    monkeypatch.syspath_prepend(library.parent)
    mpsshim.enable()
    _, line = __import__("some_library").widen(mps(1.0)), sys._getframe().f_lineno
    (event,) = recorded()
    assert (event.site, event.user_site) == (
        f"{library}:2",
        f"{__file__}:{line}",
    )


def test_html_escapes_the_users_text():
    mpsshim.enable()
    module = torch.nn.Module()
    module.register_buffer("<script>", f64(1))
    module.to("mps")
    assert "&lt;script&gt;" in mpsshim.report()._repr_html_()
    assert "<table" in mpsshim.status()._repr_html_()


@pytest.mark.slow
def test_the_json_report(tmp_path):
    code = f"import mpsshim, os, sys, torch; os.chdir('/'); {NARROW}; sys.exit(5)"
    run(code, status=5, cwd=tmp_path, MPSSHIM_REPORT="out/report.json")
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (report["format_version"], report["simulated"]) == (1, SIMULATED)
    assert report["versions"]["torch"] == torch.__version__ and report["versions"]["macos"]
    assert report["patches"]["module_to"]["state"] == "applied"
    assert report["events"] == [
        {"patch": "narrow_float64", "kind": "narrowed", "what": "float64 became float32"}
        | {"origin": "data", "site": "<string>:1", "user_site": "<string>:1", "advice": None}
        | {"names": [], "count": 1, "bytes": 8, "seconds": 0}
    ]


def test_an_unwritable_path_warns_and_keeps_the_exit_status(tmp_path):
    done = run("import mpsshim; raise SystemExit(3)", status=3, MPSSHIM_REPORT=tmp_path)
    assert "cannot be written" in done.stderr


def test_a_report_can_go_to_a_stream_or_through_a_link(tmp_path):
    assert json.loads(run("import mpsshim", MPSSHIM_REPORT="/dev/stdout").stdout)["events"] == []
    link = tmp_path / "link.json"
    link.symlink_to("report.json")
    run("import mpsshim", MPSSHIM_REPORT=link)
    assert link.is_symlink() and json.loads(link.read_text())["events"] == []


def test_the_program_can_name_the_report_itself(tmp_path):
    code = """
        import os, mpsshim
        mpsshim.events.record("test", "cpu", "work")
        os.environ["MPSSHIM_REPORT"] = "report.json"
    """
    run(code, cwd=tmp_path)
    (path,) = tmp_path.iterdir()
    assert [event["count"] for event in json.loads(path.read_text())["events"]] == [1]


@pytest.mark.slow
def test_nothing_appears_beside_the_report_before_the_program_ends(tmp_path):
    code = """
        import os, subprocess, sys, torch
        child = "import torch; torch.ones(1).double().to('mps')"
        subprocess.run([sys.executable, "-c", child], check=True)
        assert not os.listdir()
        os.makedirs("run")
    """
    run(code, cwd=tmp_path, MPSSHIM=1, MPSSHIM_REPORT="run/report.json")
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["report.json"]
    assert json.loads((tmp_path / "run/report.json").read_text())["events"]


@pytest.mark.slow
@pytest.mark.parametrize("can_replace", [True, False])
def test_a_failed_write_leaves_the_earlier_report(can_replace, tmp_path):
    (report := tmp_path / "report.json").write_text('{"events": []}')
    code = f"""
        import errno, os, resource, torch

        def refuse(*paths):
            resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))
            raise OSError(errno.EBUSY, "it is a mount point")

        if {can_replace}:
            resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))
        else:
            os.replace = refuse
    """
    assert "cannot be written" in run(code, MPSSHIM=1, MPSSHIM_REPORT=report).stderr
    assert list(tmp_path.iterdir()) == [report] and report.read_text() == '{"events": []}'


@pytest.mark.slow
def test_a_report_to_redirected_output_erases_none_of_it(tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    code = (
        f"import os, torch; os.dup2(os.open({str(log)!r}, os.O_WRONLY | os.O_APPEND), 1); print(1)"
    )
    run(code, MPSSHIM=1, MPSSHIM_REPORT="/dev/stdout")
    assert "events" in json.loads(log.read_text().removeprefix("earlier\n1\n"))
