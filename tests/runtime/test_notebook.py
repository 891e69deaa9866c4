"""The summary in a real Jupyter kernel."""

import json

import pytest
from helpers import needs, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("notebook"),
    needs("ipykernel", "jupyter_client"),
]

KERNEL = """
    import json, os, jupyter_client.manager
    manager, client = jupyter_client.manager.start_new_kernel()
    outputs = {}
    for name, cell in json.loads(os.environ["CELLS"]).items():
        seen = outputs[name] = []
        client.execute_interactive(cell, output_hook=lambda m: seen.append(m["content"]), timeout=300)
    manager.shutdown_kernel(now=True)
    print(json.dumps(outputs, default=str))
"""
TRAIN = "torch.ones(1, device={!r}, requires_grad=True).sum().backward()"
NARROW = "torch.ones(1, dtype=torch.float64).to('mps')"
CELLS = {
    "imports": "import mpsshim, torch",
    "trains on the cpu": TRAIN.format("cpu"),
    "trains on the cpu again": f"{TRAIN.format('cpu')}  # again",
    "trains on the gpu": TRAIN.format("mps"),
    "narrows": f"pass\nx = {NARROW}",
    "is run again": f"pass\nx = {NARROW}",
    "does nothing": "y = 1",
    "is harmless": "y = torch.special.log_ndtr(x)",
    "is harmless again": "z = torch.special.log_ndtr(x)",
    "has a name like HTML": (
        "m = torch.nn.Module(); m.register_buffer('<b>x</b>', torch.ones(1).double()); _ = m.to('mps')"
    ),
    "narrows and fails": f"{NARROW} + torch.ones(1)",
    "goes back to the cpu": f"{TRAIN.format('cpu')}  # later",
    "runs a script": f'import sys\n!"{{sys.executable}}" -c "import mpsshim, torch; {NARROW}"',
    "is captured": f"%%capture\n{NARROW}  # unseen",
    "is timed": f"%%time\n_ = {NARROW}",
    "is timed too": f"%%time\nw = {NARROW}",
    "defines a loader": "load = lambda v: torch.tensor([v], dtype=torch.float64).to('mps')",
    "loads a huge value": "_ = load(1e300)",
    "loads a tiny value": "_ = load(1e-300)",
    "shows the report": "mpsshim.report()",
    "shows the status": "mpsshim.status()",
    "unloads": "%load_ext mpsshim\n%unload_ext mpsshim\nprint(mpsshim.status()['module_to'].state)",
    "loads": "%load_ext mpsshim\nprint(mpsshim.status()['module_to'].state)",
}


@pytest.fixture(scope="module")
def outputs():
    return json.loads(run(KERNEL, CELLS=json.dumps(CELLS)).stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def said(outputs):
    return {name: "".join(m.get("text", "") for m in seen) for name, seen in outputs.items()}


def test_the_summary_follows_the_cell_that_caused_it(said):
    text = said["narrows"]
    assert text.count("mpsshim:") == 1 and "[float32] cell In[5], line 2: float64 became" in text
    assert "%env MPSSHIM_FLOAT64=exact" in text and "Did it run on the GPU? Yes." in text


def test_nothing_is_said_twice_or_without_cause(said):
    quiet = ("imports", "trains on the cpu again", "trains on the gpu", "is run again")
    assert [said[name] for name in (*quiet, "does nothing", "is harmless again")] == [""] * 6
    assert said["runs a script"].count("mpsshim: summary") == 1


def test_a_harmless_cell_does_not_clear_an_earlier_doubt(said):
    text = said["is harmless"]
    assert "[workaround]" in text and "checked [float32]" in text and "became" not in text


def test_training_on_the_cpu_is_pointed_out(said):
    (line,) = said["trains on the cpu"].splitlines()
    assert "[gpu-unused]" in line and 'accelerator="mps"' in line
    assert "[cpu-training]" in said["goes back to the cpu"]


def test_the_users_text_stays_text(outputs, said):
    assert "<b>x</b>" in said["has a name like HTML"]
    assert not any("data" in message for message in outputs["has a name like HTML"])
    (table,) = (m["data"]["text/html"] for m in outputs["shows the report"] if "data" in m)
    assert "&lt;b&gt;x&lt;/b&gt;" in table and "<b>" not in table


def test_a_cell_that_fails_gets_its_hint_and_its_summary(outputs, said):
    assert [m["ename"] for m in outputs["narrows and fails"] if "ename" in m] == ["RuntimeError"]
    text = said["narrows and fails"]
    assert "`%env MPSSHIM_DEVICE_ALIGN=1`" in text and "[float32] cell In[11]" in text


def test_magics_do_not_hide_the_summary(said):
    assert said["is captured"].count("[float32]") == 1
    assert "[float32] cell In[15], line 1 via <timed exec>" in said["is timed"]
    assert "[float32] cell In[16], line 1 via <timed exec>" in said["is timed too"]


def test_a_function_is_checked_for_damage_in_each_cell_that_calls_it(said):
    assert "PrecisionWarning: cell In[17], line 1: narrowing" in said["loads a huge value"]
    text = said["loads a tiny value"]
    assert "[damaged] cell In[17], line 1" in text and "1e-300 into zero" in text


def test_the_status_and_the_extension(outputs, said):
    (table,) = (m["data"]["text/html"] for m in outputs["shows the status"] if "data" in m)
    assert "narrow_float64" in table
    assert (said["unloads"], said["loads"]) == ("disabled\n", "applied\n")
