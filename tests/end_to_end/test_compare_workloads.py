"""`mpsshim compare` on users' scripts and real libraries, on a device with rounding of its own."""

import json
import re

import pytest
from helpers import ROOT, TORCH, command, needs, script, skip_unless_exhaustive

pytestmark = [
    pytest.mark.slow,
    pytest.mark.simulator,
    pytest.mark.skipif(TORCH < 13, reason="older releases lack ops that the libraries need"),
]
HERE = ROOT / "tests/end_to_end"
# Each script's library, and its options.
WORKLOADS = {
    "gradscaler_vae": ("numpy", ()),
    "cuda_only": ("numpy", ("--enable", "cuda")),
    "stray_module": ("numpy", ("--enable", "device_align")),
    **{name: (name, ()) for name in ("nflows", "lightning", "gpytorch", "torchdiffeq")},
    **{name: (name, ()) for name in ("neuralprocesses", "deepsensor", "cell2location")},
    "geometric": ("torch_geometric", ()),
    "scvi_sparse": ("scvi", ()),
    "sbi_npe": ("sbi", ()),
    "sbi_vi": ("sbi", ()),
}
RECIPES = {"cell2location": "cell2location", "deepsensor": "deepsensor", "sbi": "sbi"}
RECIPES |= {"gpytorch": "botorch", "mixed-precision": "numpy"}
ALWAYS = [("cuda_only", 1), ("lightning", 1)]
seeds = pytest.mark.parametrize("seed", range(1, 6))


def compared(folder, *words, seed=1):
    options = ("-m", "mpsshim", "compare", "--report", "verdict.json")
    command(*options, *words, cwd=folder, status=None, MPSSHIM_SIMULATE_NOISE=seed)
    return json.loads((folder / "verdict.json").read_text())


@seeds
@pytest.mark.parametrize("name", [pytest.param(k, marks=needs(v[0])) for k, v in WORKLOADS.items()])
def test_a_workload_agrees(name, seed, tmp_path, request):
    if (name, seed) not in ALWAYS:
        skip_unless_exhaustive(request)
    path = HERE / f"workloads/train_{name}.py"
    found = compared(tmp_path, *WORKLOADS[name][1], path, "mps", seed=seed)
    assert found["verdict"] == "agree" and found["steps"] >= 10, found["text"]


@seeds
@pytest.mark.parametrize("name", [pytest.param(k, marks=needs(v)) for k, v in RECIPES.items()])
def test_a_recipe_agrees(name, seed, tmp_path, request):
    skip_unless_exhaustive(request)
    page = (ROOT / f"docs/guide/recipes/{name}.md").read_text("utf-8")
    script(tmp_path / "recipe.py", "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    found = compared(tmp_path, "recipe.py", seed=seed)
    assert found["verdict"] == "agree" and found["steps"] >= 10, found["text"]


@needs("neuralprocesses")
def test_the_narrowed_convgnp_differs_and_exact_cures_it(tmp_path):
    code = f"""
        import sys
        sys.path.append({str(HERE / "science")!r})
        import convgnp, mpsshim
        print(mpsshim.compare(lambda: convgnp.measure("mps", [0]), steps=40))
    """
    variables = {"MPSSHIM_SIMULATE_NOISE": 1, "MPSSHIM_FLOAT64": "narrow"}
    said = command(script(tmp_path / "gp.py", code), cwd=tmp_path, **variables).stdout
    assert "differs" in said and "Set MPSSHIM_FLOAT64=exact:" in said, said
