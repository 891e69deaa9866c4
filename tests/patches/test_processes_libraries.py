"""Other libraries' workers, and results that depend on neither their fetcher nor a worker's imports."""

import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from helpers import command, f64, mps, needs, run, script

import mpsshim

pytestmark = pytest.mark.slow
PROGRAM = """
    import torch

    def task(model, x):
        return model(x).detach(), torch.ones(1, dtype=torch.float64, device="mps")

    if __name__ == "__main__":
        import mpsshim
        from mpsshim.dtypes.whole_process import keep_float64
        from mpsshim.patching.edits import Edits
        keep_float64(Edits("pot"))  # as importing such a library does, in this process alone
        jobs = []
        for dtype in (torch.float32, torch.float64):
            x = torch.full((2,), 1 + 1e-12, dtype=dtype, device="mps")
            jobs.append((torch.nn.Linear(2, 2).to("mps", dtype), x))
        call = lambda job: task(*job)
{}
        assert len(results) == 2
        for job, result in zip(jobs, results):
            torch.testing.assert_close(result, task(*job), rtol=0, atol=0)
"""
RUNNERS = {
    "joblib": """
        import joblib
        results = joblib.Parallel(n_jobs=2)(joblib.delayed(call)(job) for job in jobs)""",
    "loky": """
        import loky
        results = list(loky.get_reusable_executor(1).map(call, jobs))""",
    "distributed": """
        from distributed import Client
        with Client(n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
            scattered = client.scatter(jobs[1][1])
            futures = client.submit(call, jobs[0]), client.submit(task, jobs[1][0], scattered)
            results = client.gather(futures)""",
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs(name)) for name in RUNNERS])
def test_a_librarys_workers_give_the_parents_results(name, tmp_path):
    path = script(tmp_path / "main.py", PROGRAM.format(RUNNERS[name]))
    command(path, cwd=tmp_path, MPSSHIM=1)


@pytest.mark.parametrize("first", ["pass", "import torch", "import mpsshim"])
def test_a_message_opens_whatever_was_imported_first(first, exact, tmp_path):
    tensors = [mps(1.0), f64(1 + 1e-12).to("mps"), f64(2).to_sparse().to("mps")]
    for index, t in enumerate(tensors):
        (tmp_path / str(index)).write_bytes(ForkingPickler.dumps(t))
    code = f"""
        {first}
        import pickle
        tensors = [pickle.load(open(name, "rb")) for name in "210"]
        import mpsshim
        assert mpsshim.status()["processes"].state == "applied", mpsshim.status()
        print([(t.device.type, t.to_dense().item()) for t in tensors])
    """
    assert run(code, cwd=tmp_path).stdout.strip() == str(
        [("mps", v) for v in (2.0, 1 + 1e-12, 1.0)]
    )


def test_a_result_takes_nothing_from_the_state_of_its_fetcher(monkeypatch):
    monkeypatch.delenv(
        "MPSSHIM_PARENT"
    )  # or the worker's events would be in every later test's report
    mpsshim.enable()
    message = bytes(ForkingPickler.dumps(mps(1.0, 2.0).requires_grad_()))

    def under_grad(result):
        torch.func.grad(lambda x: (result.get(120), x * 2)[1])(torch.tensor(1.0))

    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for fetch in (torch.inference_mode()(lambda result: result.get(120)), under_grad):
            fetch(result := pool.apply_async(pickle.loads, (message,)))
            t = result.get()
            t.square().sum().backward()
            assert not t.is_inference() and t.grad.tolist() == [2, 4]
