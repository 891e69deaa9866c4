import pytest
import torch
from helpers import command, f64, mps, needs, run, script

import mpsshim
from mpsshim.dtypes import narrowing
from mpsshim.ops import cpu_fallback

WORK = """
    import torch
    x = torch.full((2,), 0.5, dtype=torch.float64).to("mps")
    print(torch.special.ndtri(x).sum().item())
"""


@pytest.mark.slow
@needs("nflows")
@pytest.mark.simulator  # a Mac can crash when threads share its GPU
def test_threads_importing_and_training_at_once():
    code = """
        import concurrent.futures, sys
        sys.setswitchinterval(1e-5)

        def train(number):
            if number % 2:
                import mpsshim
            import torch
            from nflows.distributions.normal import StandardNormal
            layer, normal = torch.nn.Linear(1, 1).double().to("mps"), StandardNormal([1]).to("mps")
            for _ in range(100):
                normal.log_prob(layer(torch.ones(1, 1, dtype=torch.float64).to("mps"))).backward()
            return layer.bias.grad.isfinite().item()

        import mpsshim
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            print(*pool.map(train, range(4)), max(e.count for e in mpsshim.report().events))
    """
    assert run(code, MPSSHIM=1).stdout.split() == ["True"] * 4 + ["400"]


@pytest.mark.slow
@pytest.mark.simulator  # Metal does not survive a fork
def test_forked_workers_report_through_the_parent(tmp_path):
    code = """
        import mpsshim, multiprocessing, torch

        def work():
            torch.ones(1, dtype=torch.float64).to("mps")

        workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(2)]
        for step in ("start", "join"):
            for worker in workers:
                getattr(worker, step)()
        work()  # only now: a child that is forked afterwards cannot use MPS
        print(*[event.count for event in mpsshim.report().events])
    """
    done = command(script(tmp_path / "forks.py", code))
    assert done.stdout == "3\n" and done.stderr.count("mpsshim:") == 1


@pytest.mark.slow
def test_warnings_as_errors():
    done = run(WORK, "-W", "error", MPSSHIM=1, MPSSHIM_KERNEL_BUGS="on", MPSSHIM_KERNEL_LIMITS="on")
    assert done.stdout == "0.0\n" and "Warning" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("closing", ["sys.stderr.close()", "os.close(2)", "sys.stderr = None"])
def test_closed_stderr(closing):
    done = run(f"\n    import os, sys; {closing}{WORK}", MPSSHIM=1, MPSSHIM_LOG="verbose")
    assert (done.stdout, done.stderr) == ("0.0\n", "")


@pytest.mark.slow
@pytest.mark.installation
def test_an_unusable_home_and_cache(tmp_path):
    blocker = script(tmp_path / "a-file", "")  # permissions do not stop root
    done = run(WORK, MPSSHIM=1, HOME=blocker, XDG_CACHE_HOME=blocker, TMPDIR=tmp_path)
    assert done.stdout == "0.0\n"


def test_ctrl_c_during_a_repair(monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    mpsshim.enable()
    layer = torch.nn.Linear(2, 2).double()
    weights = layer.weight.tolist()
    with monkeypatch.context() as patched:
        patched.setattr(narrowing, "cast_if_harmless", interrupt)
        patched.setattr(cpu_fallback.operands, "outputs", interrupt)
        for repair in (
            lambda: f64(1).to("mps"),
            lambda: layer.to("mps"),
            lambda: torch.special.ndtri(mps(0.5)),
        ):
            with pytest.raises(KeyboardInterrupt):
                repair()
    assert layer.weight.tolist() == weights and layer.to("mps").weight.is_mps
    assert torch.special.ndtri(f64(0.5).to("mps")).item() == 0
