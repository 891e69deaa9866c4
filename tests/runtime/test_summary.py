"""The summary's three answers, and when it speaks at all."""

import re
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, builds_log_ndtr, clean_environment, command, f64, mps, needs, run, script

import mpsshim
from mpsshim.recording import events, messages

UNUSED = "[gpu-unused]"
TRAIN = "torch.ones(1, device={!r}, requires_grad=True).sum().backward()"


def answers():
    """The lines of the summary so far, under each question."""
    lines = mpsshim.report().summary().splitlines()
    assert len(lines) <= 10
    _, trust, to_do, gpu, *harmless = re.split(r"\n  (?=\S)", "\n".join(lines))
    assert trust.startswith("Can I trust") and to_do.startswith("What should I do")
    assert gpu.startswith("Did it run on the GPU")
    return trust, to_do, gpu, "".join(harmless)


@builds_log_ndtr
def test_what_may_change_a_result_comes_first_and_the_harmless_is_one_line():
    mpsshim.enable()
    for _ in range(50):
        torch.special.ndtri(mps(0.5))
        torch.special.log_ndtr(mps(0.5))
    _, line = f64(1).to("mps"), sys._getframe().f_lineno
    trust, to_do, gpu, harmless = answers()
    assert "Check them" in trust and f"test_summary.py:{line}: float64 became float32" in trust
    assert "MPSSHIM_FLOAT64=exact" in to_do and "? Yes, except for" in gpu
    assert re.fullmatch(r"Harmless: \[cpu-fallback\].*50 times.*\[workaround\].*", harmless)


@builds_log_ndtr
def test_harmless_changes_alone_ask_for_nothing():
    mpsshim.enable()
    torch.special.log_ndtr(mps(0.5))
    trust, to_do, gpu, _ = answers()
    assert "? Yes" in trust and to_do.endswith("? Nothing.") and gpu.endswith("? Yes.")


def test_damage_is_told_even_if_its_warning_was_filtered_out():
    mpsshim.enable()
    f64(1.0, 2.0, 3.0).to("mps")
    with pytest.warns(mpsshim.PrecisionWarning):
        f64(1e-60).to("mps")
    verdict, first, *_ = answers()[0].splitlines()
    assert "? Check them" in verdict and "[damaged]" in first and "1e-60 into zero" in first
    assert {event["kind"] for event in mpsshim.report().to_dict()["events"]} == {"narrowed"}


def test_every_message_at_once_keeps_to_ten_lines_and_loses_no_name_or_remedy():
    for message in messages.ALL:
        for line in range(5):
            where = {"sites": (("a.py", line),) * 2, "advice": f"mend {message.name}"}
            events.record("test", "cpu", message.name, nbytes=1, message=message.name, **where)
    trust, to_do, _, _ = answers()
    for message in messages.ALL:
        if message.weight is messages.Weight.RESULT:
            assert f"[{message.name}]" in trust
            assert (message.remedy or f"mend {message.name}")[1:] in to_do


def test_the_users_line_is_named_with_the_librarys(tmp_path, monkeypatch):
    library = script(tmp_path / "site-packages/widens.py", "def widen(x):\n    return x.double()")
    monkeypatch.syspath_prepend(library.parent)
    mpsshim.enable()
    _, line = __import__("widens").widen(mps(1.0)), sys._getframe().f_lineno
    assert f"test_summary.py:{line} via widens.py:2" in answers()[0]


def test_a_name_cannot_break_a_line_or_steer_the_terminal():
    mpsshim.enable()
    module = torch.nn.Module()
    module.register_buffer("a\nb\x1b[2J\u03b2", f64(1))
    module.to("mps")
    assert "a\\nb\\x1b[2J\u03b2" in answers()[0]


@pytest.mark.usefixtures("exact")
def test_under_exact_the_remedy_is_not_exact_again():
    with pytest.warns(mpsshim.PrecisionWarning, match=r"call \.double\(\)"):
        torch.nn.Linear(1, 1).to("mps")(f64(1e-60).to("mps"))
    trust, to_do, gpu, _ = answers()
    assert "[float32-model]" in trust and "[damaged]" in trust and "? Yes" in gpu
    assert to_do.count(".double()") == 1 and "exact" not in to_do


@pytest.mark.parametrize(
    ("mode", "words"),
    [("narrow", "place of your choice of narrow"), ("exact", "these lines again")],
)
def test_the_remedy_allows_for_the_users_own_choice(mode, words, monkeypatch):
    mpsshim.enable()
    f64(1).to("mps")
    monkeypatch.setenv("MPSSHIM_FLOAT64", mode)
    assert words in answers()[1]


def test_narrowing_leads_to_compare_unless_damage_has_settled_the_matter():
    mpsshim.enable()
    f64(1).to("mps")
    assert re.search(
        r"Run `mpsshim compare \S+` .* it does, set MPSSHIM_FLOAT64=exact", answers()[1]
    )
    with pytest.warns(mpsshim.PrecisionWarning):
        f64(1e300).to("mps")
    assert "compare" not in answers()[1] and answers()[1].count("keep float64") == 1


@pytest.mark.slow
def test_the_advice_to_compare_names_the_users_script(tmp_path):
    code = "import mpsshim, torch; torch.ones(1, dtype=torch.float64).to('mps')"
    script(tmp_path / "my fit.py", code)
    assert "`mpsshim compare 'my fit.py'`" in command("my fit.py", cwd=tmp_path).stderr


@pytest.mark.slow
@needs("IPython")
def test_under_ipython_checks_get_one_line_and_the_advice_is_the_function():
    code = """
        import IPython
        shell = IPython.InteractiveShell.instance()
        shell.run_cell("import mpsshim, torch")
        for cell in ("x = torch.ones(2, device='mps')", "y = 1", "y = x.exp()", "y = x.double()"):
            shell.run_cell(cell, store_history=True)
    """
    first, second, _notice, third = run(code, MPSSHIM_HEAL=1).stderr.split("mpsshim: ")[1:]
    assert first.startswith("[checked] so far, heal compared 1 call of 1 kind with the CPU")
    assert second.startswith("[checked] so far, heal compared 2 calls of 2 kinds with the CPU")
    assert "`mpsshim.compare(function)`" in third and "%env MPSSHIM_FLOAT64=exact" in third


def test_a_module_on_the_wrong_device_is_named_under_what_to_do():
    mpsshim.enable("device_align")
    surrogate = torch.nn.Linear(2, 1)
    surrogate(mps(1.0, 2.0))
    trust, to_do, _, _ = answers()
    assert "? Yes" in trust and "[wrong-device]" in to_do and "create surrogate on mps" in to_do


def test_training_on_the_cpu_is_an_exception_to_the_yes():
    mpsshim.enable()
    f64(1).to("mps")
    exec(TRAIN.format("cpu"))
    _, to_do, gpu, _ = answers()
    assert "[cpu-training]" in gpu and 'accelerator="mps"' in to_do


def test_the_manual_has_a_paragraph_for_each_message():
    page = (ROOT / "docs/guide/messages.md").read_text("utf-8")
    names = list(dict.fromkeys(message.name for message in messages.ALL))
    assert re.findall(r"^### (\S+)\n\n\w", page, re.MULTILINE) == names
    named = {
        name
        for path in (ROOT / "src/mpsshim").rglob("*.py")
        for name in re.findall(r'message ?= ?"([\w-]+)"', path.read_text("utf-8"))
    }
    assert "jitter" in named and named <= {message.name for message in messages.ALL}


@pytest.mark.slow
def test_the_summary_is_short_and_quiet_silences_it():
    code = "import mpsshim, torch\n" + "torch.ones(1, dtype=torch.float64).to('mps')\n" * 30
    done = run(code)
    assert done.stdout == "" and len(done.stderr.splitlines()) == 10 and "25 more" in done.stderr
    assert run(code, MPSSHIM_LOG="quiet").stderr == ""
    assert "narrow_float64 applied" in run(code, MPSSHIM_LOG="verbose").stderr


@pytest.mark.parametrize(
    ("code", "variables"),
    [
        ("import mpsshim, torch; torch.backends.mps.is_available()", {}),
        (f"import torch, mpsshim; {TRAIN.format('cpu')}", {"MPSSHIM": 1}),
    ],
)
@pytest.mark.slow
def test_asked_for_by_name_and_never_used_gives_one_line(code, variables):
    (line,) = run(code, **variables).stderr.splitlines()
    assert UNUSED in line and 'accelerator="mps"' in line and '.to("mps")' in line


@pytest.mark.slow
def test_mpsshim_run_says_so_and_its_children_do_not(tmp_path):
    code = """
        import subprocess, sys, torch
        print(subprocess.run([sys.executable, "-c", "import torch"], capture_output=True).stderr)
    """
    done = command("-m", "mpsshim", "run", script(tmp_path / "s.py", code))
    assert done.stdout == "b''\n" and done.stderr.count(UNUSED) == 1


@pytest.mark.slow
def test_a_program_that_only_inherits_the_shim_stays_silent(tmp_path):
    code = f"import torch; {TRAIN.format('cpu')}"
    script(tmp_path / "sitecustomize.py", "import mpsshim")
    assert run(code, MPSSHIM=1).stderr == run(code, PYTHONPATH=tmp_path).stderr == ""


@pytest.mark.parametrize(
    "code",
    [
        "import mpsshim, torch; torch.ones(1).new_zeros(1, device='mps').item()",
        "import torch; kept = torch.ones(1, device='mps'); import mpsshim",
        "import mpsshim, torch\nwith mpsshim.disabled(): torch.ones(1, device='mps').item()",
    ],
)
@pytest.mark.slow
def test_a_run_that_used_the_gpu_and_changed_nothing_is_silent(code):
    assert run(code).stderr == ""


@pytest.mark.slow
def test_a_childs_use_of_the_gpu_counts(tmp_path):
    code = """
        import multiprocessing, mpsshim, torch
        def work():
            torch.ones(1, device="mps")
        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=work)
            child.start()
            child.join()
    """
    assert command(script(tmp_path / "s.py", code)).stderr == ""


@pytest.mark.slow
def test_a_tensor_on_the_gpu_does_not_hide_training_on_the_cpu():
    text = run(f"import mpsshim, torch; torch.ones(1).to('mps'); {TRAIN.format('cpu')}").stderr
    assert "[cpu-training]" in text and UNUSED not in text


@pytest.mark.simulator
@pytest.mark.slow
def test_without_a_gpu_there_is_none_to_recommend():
    assert run(f"import mpsshim, torch; {TRAIN.format('cpu')}", MPSSHIM_SIMULATE=None).stderr == ""


@pytest.mark.slow
def test_the_summary_alone_leads_from_a_wrong_result_to_the_right_one(tmp_path):
    code = """
        import mpsshim, torch
        readings = (1000 + 1e-5 * torch.arange(5, dtype=torch.float64)).to("mps")
        print(f"{readings.std().item():.4e}")
    """
    words = f"'{sys.executable}' '{script(tmp_path / 's.py', code)}'"

    def shell(line):
        options = {"env": clean_environment(), "capture_output": True, "text": True}
        return subprocess.run(line, shell=True, check=True, **options)

    first = shell(words)
    (prefix,) = re.findall(r"Begin your command with `(.*?)`", first.stderr)
    second = shell(f"{prefix} {words}")
    assert first.stdout != second.stdout == "1.5811e-05\n"
    assert "Can I trust the numbers? Yes" in second.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gap", "variables"),
    [('mpsshim.disable("gpu_use")', {}), ("pass", {"MPSSHIM_GPU_USE": "off"})],
)
def test_what_was_not_watched_is_not_denied(gap, variables):
    code = f"""
        import mpsshim, torch
        {gap}
        mpsshim.enable("gpu_use")
        print(mpsshim.report().summary())
    """
    done = run(code, **variables)
    assert "GPU? That is not known" in done.stdout and done.stderr == ""


def test_clearing_the_events_does_not_forget_that_the_gpu_was_used():
    mpsshim.enable()
    mps(1.0)
    events.clear()
    assert answers()[2].endswith("? Yes.")
