"""One report for many processes. Most of these programs record directly, to spare importing torch."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from helpers import clean_environment, command, script

pytestmark = [pytest.mark.installation, pytest.mark.slow]

PRELUDE = """
import multiprocessing, os, signal, subprocess, sys, time, mpsshim, mpsshim.events

def work(times=1, name=None):
    for _ in range(times):
        mpsshim.events.record("test", "narrowed", "work", nbytes=8, name=name)

def start(role, **options):
    return subprocess.Popen([sys.executable, sys.argv[0], role], **options)

def outlive(parent):
    while os.getppid() == parent:
        time.sleep(0.01)

role = sys.argv[1] if sys.argv[1:] else "parent"
"""
FORK = pytest.param("fork", marks=pytest.mark.simulator)  # forking is unsafe on a Mac


class Program:
    """A script with a report, a temporary folder and a cache of its own."""

    def __init__(self, home):
        self.home, self.report = home, home / "out/report.json"
        (home / "tmp").mkdir()
        self.variables = {
            "MPSSHIM_REPORT": self.report,
            "TMPDIR": home / "tmp",
            "XDG_CACHE_HOME": home / "cache",
        }

    def write(self, code):
        self.path = script(self.home / "program.py", PRELUDE + textwrap.dedent(code))

    def run(self, code=None, **settings):
        """It returns when the last descendant has closed its output."""
        if code is not None:
            self.write(code)
        return command(self.path, **self.variables | settings)

    def start(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        environment = clean_environment(**self.variables)
        process = subprocess.Popen([sys.executable, self.path], env=environment, **pipes)
        process.stdout.readline()
        return process

    def events(self):
        return json.loads(self.report.read_text())["events"]

    def count(self):
        return sum(event["count"] for event in self.events())

    def litter(self):
        patterns = ("tmp/*", "out/.*", "cache/mpsshim/journals/*")
        return [path for pattern in patterns for path in self.home.glob(pattern)]


@pytest.fixture
def program(tmp_path_factory):
    made = Program(tmp_path_factory.mktemp("p"))  # short, since a forkserver's socket lies in it
    yield made
    assert made.litter() == []


@pytest.mark.parametrize("report", [True, False])
@pytest.mark.parametrize("end", ["pass", "os._exit(0)", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_a_child_is_counted_however_it_ends(program, end, report):
    code = f"""
        work(2, role)
        if role == "parent":
            start("child", env=os.environ | {{"TMPDIR": "/"}}, cwd="/").wait()
            assert not os.path.exists({str(program.report)!r})
        else:
            work(3, "last")
            {end}
    """
    done = program.run(code, **({} if report else {"MPSSHIM_REPORT": None}))
    assert done.stderr.count("mpsshim:") == 1
    assert "work: parent, child, last (7 times)" in done.stderr
    assert not report or program.count() == 7


@pytest.mark.parametrize("method", ["spawn", "forkserver", FORK])
def test_workers_that_are_terminated_or_never_joined(program, method):
    code = f"""
        def late():
            time.sleep(0.3)
            work(100)

        if __name__ == "__main__":
            work()
            context = multiprocessing.get_context({method!r})
            with context.Pool(2) as pool:
                pool.map(work, [2, 3])
            print(mpsshim.report().events[0].count)
            left_running = context.Pool(1)
            left_running.map(work, [10])
            context.Process(target=late).start()
    """
    done = program.run(code)
    assert (done.stdout, done.stderr.count("mpsshim:"), program.count()) == ("6\n", 1, 116)


def test_persistent_loader_workers_and_a_forkservers_imports(program, tmp_path):
    code = """
        import multiprocessing, torch

        def narrow(size):
            return torch.ones(size, dtype=torch.float64).to("mps").numel()

        def collate(batch):
            return narrow(3)

        narrow(1)  # in the server or the worker too
        if __name__ == "__main__":
            options = {"persistent_workers": True, "multiprocessing_context": "forkserver"}
            loader = torch.utils.data.DataLoader([0, 1], num_workers=1, collate_fn=collate, **options)
            list(loader)
    """
    path = script(tmp_path / "loader.py", code)
    variables = program.variables | {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME")}
    command(path, MPSSHIM=1, **variables)
    assert [(event["count"], event["bytes"]) for event in program.events()] == [(4, 64)]


@pytest.mark.parametrize("waits", [True, False], ids=["started in time", "started late"])
def test_a_child_that_outlives_its_parent(program, waits):
    code = f"""
        work()
        if role == "parent":
            command = ["sh", "-c", 'sleep {0 if waits else 0.5}; exec "$@"', "sh", sys.executable, __file__]
            child = subprocess.Popen([*command, str(os.getpid())], stdout=subprocess.PIPE)
            if {waits}:
                child.stdout.readline()
        else:
            if {waits}:
                print(flush=True)
            outlive(int(role))
            work(10)
    """
    assert "(11 times)" in program.run(code).stderr and program.count() == 12


@pytest.mark.simulator
def test_a_worker_reports_for_a_parent_that_was_killed(program):
    code = """
        work()
        parent = os.getpid()
        multiprocessing.get_context("fork").Process(target=lambda: (outlive(parent), work())).start()
        os.kill(parent, signal.SIGKILL)
    """
    program.run(code, status=-9)
    assert program.count() == 2


def test_a_child_that_was_not_told_of_its_parent(program):
    code = """
        work()
        if role == "parent":
            del os.environ["MPSSHIM_PARENT"]
            start("child").wait()
    """
    program.run(code)
    assert program.count() == 2


def test_a_child_with_a_report_of_its_own(program):
    code = """
        work(1 if role == "parent" else 5)
        if role == "parent":
            start("child", env=os.environ | {"MPSSHIM_REPORT": "own.json"}).wait()
    """
    program.run(code, cwd=program.home)
    assert program.count() == 1
    assert json.loads((program.home / "own.json").read_text())["events"][0]["count"] == 5


def test_a_stale_parent(program):
    ended = program.run("print(os.environ['MPSSHIM_PARENT'])").stdout.strip()
    for stale in (ended, f"{os.getpid()}:abc:x:{program.report}", "[1]", '{"folder": 1}'):
        program.report.unlink()
        assert ": work\n" in program.run("work()", MPSSHIM_PARENT=stale).stderr
        assert program.count() == 1


def test_runs_that_overlap_add_up_and_a_later_one_starts_afresh(program):
    program.write("work(); print(flush=True); sys.stdin.read()")
    first, killed = program.start(), program.start()
    killed.kill()
    killed.communicate()
    for _ in range(2):  # these overlap with the first, but not with each other
        program.start().communicate()
    others = [program.start() for _ in range(3)]
    for process in (first, *others):
        process.stdin.close()
    while any(process.poll() is None for process in (first, *others)):
        assert program.count() >= 4  # never torn
    assert program.count() == 7
    program.start().communicate()
    assert program.count() == 1


def test_a_job_that_was_still_importing_when_another_ended(program):
    slow = "import logging, sys; print(flush=True); sys.stdin.read()\n" + PRELUDE + "work(2)"
    program.path = script(program.home / "slow.py", slow)
    job = program.start()
    program.run("work()")
    job.communicate()
    assert program.count() == 3


@pytest.mark.parametrize("report", [True, False])
def test_the_next_run_clears_up_after_one_that_was_killed(program, report):
    settings = {} if report else {"MPSSHIM_REPORT": None}
    program.run("work(5); os._exit(0)", **settings)
    assert list(program.home.glob("tmp/*")) == []
    assert ": work\n" in program.run("work()", **settings).stderr
    assert not report or program.count() == 1


@pytest.mark.parametrize(
    "end", ["pass", "mpsshim.recording.events.update_mirror(event); os._exit(0)"]
)
def test_totals_that_a_caller_keeps_itself(program, end):
    code = f"""
        if role == "parent":
            start("child").wait()
        else:
            event = mpsshim.events.record("test", "narrowed", "work")
            event.count += 4
            {end}
    """
    program.run(code)
    assert program.count() == 5


def test_cleared_events_are_not_reported(program):
    program.run(
        "start('child').wait() if role == 'parent' else (work(5), mpsshim.events.clear(), work())"
    )
    assert program.count() == 1


def test_children_are_counted_without_a_cache(program):
    blocker = script(program.home / "a-file", "")
    code = "work(); role == 'parent' and start('child').wait()"
    assert "(2 times)" in program.run(code, MPSSHIM_REPORT=None, XDG_CACHE_HOME=blocker).stderr


@pytest.mark.parametrize("report", [True, False])
def test_a_parent_with_nothing_to_record_reports_for_its_child(program, report):
    code = """
        if role == "parent":
            start("child").wait()
            start("idle", env={**os.environ, "MPSSHIM_PARENT": ""}).wait()  # it sweeps the cache
            print("over", file=sys.stderr)
        elif role == "child":
            work(3)
    """
    done = program.run(code, **({} if report else {"MPSSHIM_REPORT": None}))
    assert "(3 times)" in done.stderr.partition("over")[2]
    assert not report or program.count() == 3


@pytest.mark.parametrize(
    "end",
    [
        "os.execlp('sh', 'sh', '-c', '\"$@\"; true', 'sh', sys.executable, __file__, 'child')",
        "late.append(lambda: start('child').wait())",
    ],
    ids=["it became another program", "it has printed its summary"],
)
def test_a_child_reports_for_itself_if_its_parent_runs_but_will_not(program, end):
    first = "import atexit; late = []; atexit.register(lambda: [f() for f in late])\n"
    code = f"{first}{PRELUDE}\n{end} if role == 'parent' else work(3)"
    program.path = script(program.home / "program.py", code)
    assert "(3 times)" in program.run(MPSSHIM_REPORT=None).stderr


def test_a_process_with_no_relatives_writes_nothing(program):
    done = program.run("work(2)", MPSSHIM_REPORT=None)
    assert "(2 times)" in done.stderr and not (program.home / "cache").exists()
