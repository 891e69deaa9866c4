"""`mpsshim compare`, as people type it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import clean_environment, command, script

from mpsshim.comparing import folders

pytestmark = [pytest.mark.simulator, pytest.mark.slow, pytest.mark.installation]

TRAIN = """
    import os, sys, pathlib, torch
    from torch import nn

    device = sys.argv[1]
    os.mkdir("results")
    assert open("../data.txt").read() == "data"
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 1)).to(device)
    model.load_state_dict(torch.load("best.pt", map_location=device), strict=False)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    loader = torch.utils.data.DataLoader(torch.randn(64, 4), 16, shuffle=True, num_workers=1)
    while True:
        for x in loader:
            optimizer.zero_grad()
            model(x.to(device)).square().mean().backward()
            optimizer.step()
            torch.save(model.state_dict(), pathlib.Path(__file__).parent / "best.pt")
            pathlib.Path(sys.argv[2]).write_text("overwritten")
"""


def compare(*words, cwd, status):
    return command(
        "-m", "mpsshim", "compare", *words, cwd=cwd, status=status, MPSSHIM_SIMULATE_NOISE=1
    )


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("device", "options"), [("mps", ()), ("cuda", ("--enable", "cuda"))])
def test_an_endless_unseeded_script_agrees_and_loses_no_file(tmp_path, device, options):
    import torch

    project = script(tmp_path / "project/train.py", TRAIN).parent
    torch.save({}, project / "best.pt")
    (tmp_path / "data.txt").write_text("data")
    (project / "log").write_text("mine")
    before, report = files_in(project), tmp_path / "verdict.json"
    words = (*options, "--steps", 6, "--report", report, "train.py", device, project / "log")
    done = compare(*words, cwd=project, status=0)
    assert "agrees with the CPU" in done.stdout and "Not protected" in done.stderr
    assert done.stderr.count("mpsshim compare: run ") == 3
    assert json.loads(report.read_text())["steps"] == 6
    assert files_in(project) == before and not (project / "results").exists()


def test_a_difference_names_the_users_line_and_its_remedy(tmp_path):
    code = """
        import torch
        times = (1e6 + torch.rand(9, dtype=torch.float64)).to("mps")
        print(times.std())
    """
    script(tmp_path / "a<b>.py", code)
    done = compare("--report", "verdict.html", "a<b>.py", cwd=tmp_path, status=1)
    assert "(a<b>.py:3)" in done.stdout and "MPSSHIM_FLOAT64=exact" in done.stdout
    page = (tmp_path / "verdict.html").read_text("utf-8")
    assert "a&lt;b&gt;.py:3" in page and "<b>" not in page and "data:image/png" in page


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("raise ValueError('my own')", "ValueError: my own"),
        ("import os; print('last words', flush=True); os.abort()", "killed by SIGABRT"),
        ("import argparse; argparse.ArgumentParser().error('no --data')", "no --data"),
        ("import torch; torch.ones(1).sum().item()", "never used the GPU"),
    ],
)
def test_no_verdict_comes_with_its_reason(tmp_path, code, shown):
    script(tmp_path / "program.py", code)
    done = compare("-m", "program", cwd=tmp_path, status=2)
    assert done.stdout.startswith("No verdict") and shown in done.stdout
    assert "mpsshim-compare-" not in done.stdout


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupt_leaves_no_process_and_no_change(tmp_path, ending):
    code = """
        import os, subprocess, sys, time
        open("best.pt", "w").write("lost")
        child = subprocess.Popen(["sleep", "600"])
        open(sys.argv[1] + ".part", "w").write(f"{os.getpid()} {child.pid}")
        os.rename(sys.argv[1] + ".part", sys.argv[1])
        time.sleep(600)
    """
    project, started = script(tmp_path / "project/train.py", code).parent, tmp_path / "started"
    (project / "best.pt").write_text("mine")
    (tmp_path / "scratch").mkdir()
    process = subprocess.Popen(
        [sys.executable, "-m", "mpsshim", "compare", "train.py", started],
        cwd=project,
        env=clean_environment(TMPDIR=tmp_path / "scratch"),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while not started.exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(ending)
    assert process.wait() in (128 + ending, -signal.SIGKILL)

    def is_running(pid):
        state = Path(f"/proc/{pid}/stat")
        try:
            return state.read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    for _ in range(600):
        if not any(map(is_running, started.read_text().split())):
            break
        time.sleep(0.05)
    else:
        pytest.fail("a process is still running")
    assert (project / "best.pt").read_text() == "mine"
    assert ending == signal.SIGKILL or not list((tmp_path / "scratch").glob("mpsshim-compare-*"))


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (("--steps", "some", "train.py"), "whole number above 0, or all"),
        (("--report", "verdict.txt", "train.py"), ".html or .json"),
        (("absent.py",), "no file called absent.py"),
        (("train.py",), "too much to copy"),
    ],
)
def test_bad_input_is_refused_before_any_run(tmp_path, words, shown):
    script(tmp_path / "train.py", "")
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(folders.MOST_BYTES + 1)  # it takes no room
    assert shown in " ".join(compare(*words, cwd=tmp_path, status=2).stderr.split())


def test_a_link_inside_the_folder_leads_into_the_copy_and_an_environment_is_shared(tmp_path):
    project = script(tmp_path / "project/.venv/pyvenv.cfg", "").parents[1]
    (project / "epoch3.pt").write_text("mine")
    (project / "last.pt").symlink_to(project / "epoch3.pt")
    (tmp_path / "scratch").mkdir()
    copy = folders.Copy(project, tmp_path / "scratch")
    for _ in range(2):
        copy.refresh()
        assert (copy.path / "last.pt").read_text() == "mine"
        (copy.path / "last.pt").write_text("written")
    assert (project / "epoch3.pt").read_text() == "mine" and os.path.islink(copy.path / ".venv")


def test_it_is_not_imported_until_it_is_used():
    code = (
        "import mpsshim, torch, sys; assert 'mpsshim.comparing' not in sys.modules; mpsshim.compare"
    )
    command("-c", code)
