"""The summary, the hints and the report claim no more than the shim knows."""

import json

import pytest
import torch
from helpers import command, run, script

import mpsshim

slow = pytest.mark.slow
FOR_CUDA = """
    import mpsshim, torch
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Linear(2, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(torch.randn(2, device=device)).square().backward()
        optimizer.step()
        assert model.weight.is_cuda == (device == "cuda")
    driver = {"driver": "gesvd"} if device == "cuda" else {}
    torch.linalg.svdvals(model.weight, **driver)
"""


@slow
@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("raise RuntimeError('step 1 failed')", "RuntimeError"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("try: 1 / 0\nexcept Exception: sys.exit(1)", "ZeroDivisionError"),
        ("try: sys.exit('no checkpoint')\nfinally: print()", "SystemExit"),
        ("import threading; threading.Thread(target=lambda: [][0]).start()", "IndexError"),
    ],
)
def test_a_crash_is_no_clean_bill(ending, error, tmp_path):
    code = f"import mpsshim, sys, torch; torch.ones(2).cuda()\n{ending}"
    said = run(code, status=None, MPSSHIM_CUDA=1, MPSSHIM_REPORT=tmp_path / "r.json").stderr
    assert "numbers? Not as a finished result" in said and "do? Nothing" not in said
    (warning,) = json.loads((tmp_path / "r.json").read_text())["warnings"]
    assert (warning["name"], warning["what"]) == ("stopped", f"{error} was raised")


@slow
def test_a_crash_with_no_change_gets_no_summary_and_a_clean_exit_is_no_crash():
    assert (
        "mpsshim"
        not in run("import mpsshim, torch; torch.ones(2, device='mps'); 1 / 0", status=1).stderr
    )
    code = "import mpsshim, sys, torch; torch.ones(2).cuda()\ntry: 1 / 0\nexcept Exception: sys.exit(0)"
    assert "numbers? Yes" in run(code, MPSSHIM_CUDA=1).stderr
    caught = "import mpsshim, sys, torch; torch.ones(2).cuda()\ntry: sys.exit(2)\nexcept SystemExit: pass"
    assert "numbers? Yes" in run(caught, MPSSHIM_CUDA=1).stderr


@slow
def test_a_crashed_worker_is_no_clean_bill_and_a_pool_that_ends_is_no_crash():
    start = "import mpsshim, multiprocessing as mp, torch; torch.ones(2).cuda(); mp.set_start_method('spawn')\n"
    crash = "worker = mp.Process(target=divmod, args=(1, 0)); worker.start(); worker.join()"
    assert "a worker process ended with the status 1" in run(start + crash, MPSSHIM_CUDA=1).stderr
    pool = "with mp.Pool(1) as pool: pool.map(abs, [1])"
    assert "numbers? Yes" in run(start + pool, MPSSHIM_CUDA=1).stderr


@slow
def test_a_setting_that_is_on_is_not_advised():
    code = "import mpsshim, torch, torch._dynamo; torch.ones(1, requires_grad=True).backward()"
    said = run(code, MPSSHIM_CUDA=1).stderr
    assert "[gpu-unused]" in said and "MPSSHIM_CUDA" not in said


@slow
def test_a_script_for_cuda_is_led_to_the_flag_and_told_of_the_redirection(tmp_path):
    path = script(tmp_path / "train.py", FOR_CUDA)
    said = command(path, MPSSHIM_REPORT=tmp_path / "r.json").stderr
    assert "train.py:2 asks for CUDA: set MPSSHIM_CUDA=1" in said and '"mps"' not in said
    warnings = json.loads((tmp_path / "r.json").read_text())["warnings"]
    assert {warning["name"] for warning in warnings} == {"cpu-training", "gpu-unused"}
    said = command("-m", "mpsshim", "run", "--cuda", path).stderr
    assert "[cuda] CUDA was redirected" in said and 'device.type == "cuda"' in said
    assert "GPU? Yes" in said and "[copied]" not in said


@slow
def test_compare_takes_cuda(tmp_path):
    script(tmp_path / "train.py", FOR_CUDA)
    assert "agree" in command("-m", "mpsshim", "compare", "--cuda", "train.py", cwd=tmp_path).stdout


@slow
@pytest.mark.parametrize(
    ("code", "variable"),
    [
        ("assert torch.cuda.is_available(), 'training needs a GPU'", "CUDA"),
        (
            "import torch.distributed as d; d.init_process_group('nccl', store=d.HashStore(), rank=0, world_size=1)",
            "CUDA",
        ),
        (
            "try: torch.ones(2) + torch.ones(2, device='mps')\nexcept RuntimeError: raise ValueError('failed')",
            "DEVICE_ALIGN",
        ),
        ("try: torch.ones(2).cuda()\nexcept Exception: sys.exit(1)", "CUDA"),
    ],
)
def test_an_error_names_its_setting(code, variable):
    assert (
        f"set MPSSHIM_{variable}=1" in run(f"import mpsshim, sys, torch\n{code}", status=1).stderr
    )


@slow
def test_yes_needs_work_on_the_gpu():
    code = """
        import mpsshim, torch
        answer = lambda: print(mpsshim.report().summary().partition("on the GPU? ")[2])
        model, x = torch.nn.Linear(2, 1), torch.ones(2)
        model.load_state_dict({k: v.to("mps") for k, v in model.state_dict().items()})
        model(x), answer()
        model(x).backward(), answer()
        torch.ones(2, 2, device="mps") @ x.to("mps"), answer()
        model.to("mps")(x.to("mps")).backward(), answer()
    """
    answers = run(code).stdout.splitlines()
    assert [answer.split()[0] for answer in answers] == ["Tensors", "Tensors", "Only", "Yes,"]
    predicts = "import mpsshim, torch; torch.nn.Conv1d(1, 1, 1).cuda()(torch.ones(1, 2).cuda())"
    assert "GPU? Yes." in run(predicts, MPSSHIM_CUDA=1).stderr


@slow
def test_heal_says_what_it_checked():
    code = "import mpsshim, torch; torch.nn.Linear(2, 1).to('mps')(torch.ones(2, device='mps')).backward()"
    assert "[checked] heal compared" in run(code, MPSSHIM_HEAL=1).stderr


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ([1, 2.8e-208], "Check them first."),
        ([1e-60, 1e60], "No."),
        ([1e-60, 2**24, 2**24 + 1], "No."),
    ],
)
def test_a_value_that_becomes_zero_is_a_doubt_and_is_in_the_json(values, verdict):
    mpsshim.enable()
    with pytest.warns(mpsshim.PrecisionWarning):
        torch.tensor(values, dtype=torch.float64).to("mps")
    report = mpsshim.report()
    assert f"numbers? {verdict}" in report.summary() and "[damaged]" in report.summary()
    (warning,) = report.to_dict()["warnings"]
    assert warning["name"] == "damaged" and warning["what"] in report.summary()


@slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_stops_at_nccl_is_heard_although_its_parent_goes_on(method, tmp_path):
    code = f"""
        import torch, torch.distributed as dist

        def work(rank):
            dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)

        if __name__ == "__main__":
            try:
                torch.multiprocessing.start_processes(work, start_method="{method}")
            except Exception:
                pass
    """
    said = command("-m", "mpsshim", "run", script(tmp_path / "train.py", code)).stderr
    assert said.count("set MPSSHIM_CUDA=1") == 1 and "gpu-unused" not in said
