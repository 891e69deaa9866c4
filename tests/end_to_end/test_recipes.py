"""The manual's recipes, cell after cell as a reader would run them, judged by what they print."""

import re

import pytest
from helpers import ROOT, TORCH, command, needs, script

pytestmark = pytest.mark.slow
FOLDER = ROOT / "docs/guide/recipes"


@pytest.fixture
def follow(wheel_python, tmp_path):
    """Runs a page, and returns what it printed and the summary's names that the page must explain."""

    def run(name):
        page = (FOLDER / f"{name}.md").read_text("utf-8")
        cells = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
        path = script(tmp_path / "recipe.py", "\n".join(cells))
        done = command(path, python=wheel_python, cwd=tmp_path)
        concerns = set(re.findall(r"^    \[([\w-]+)\] ", done.stderr, re.MULTILINE))
        assert all(f"`[{concern}]`" in page for concern in concerns)
        return done.stdout, concerns

    return run


def figures(printed, label):
    return [float(word) for word in re.search(rf"{label}: (.*)", printed)[1].split()]


def test_every_recipe_has_a_test():
    for page in FOLDER.glob("*.md"):
        assert f"test_{page.stem.replace('-', '_')}" in globals()


@needs("cell2location")
def test_cell2location(follow):
    printed, concerns = follow("cell2location")
    assert "cell2location ran on mps:0" in printed and "scVI ran on mps:0" in printed
    for label in ("true signatures", "true abundances", "their own type"):
        assert figures(printed, label)[0] > 0.9
    assert concerns == {"float32"}


@needs("sbi")
def test_sbi(follow):
    printed, concerns = follow("sbi")
    assert "sbi ran on mps:0" in printed and "nflows ran on mps:0" in printed
    assert figures(printed, "Posterior mean") == pytest.approx([0.5, -0.5], abs=0.08)
    assert figures(printed, "Posterior sd") == pytest.approx([0.2, 0.2], abs=0.06)
    assert figures(printed, "log-likelihood") == pytest.approx([-1.63], abs=0.15)
    assert concerns == {"float32"}


@needs("deepsensor")
def test_deepsensor(follow):
    printed, concerns = follow("deepsensor")
    assert "DeepSensor ran on mps:0" in printed and not concerns
    assert figures(printed, "error in kelvin")[0] < figures(printed, "other days")[0] / 2


@needs("botorch")
def test_gpytorch(follow):
    printed, concerns = follow("gpytorch")
    assert "GPyTorch ran on mps:0 in torch.float32" in printed and not concerns
    assert figures(printed, "true curve")[0] < 0.03
    assert figures(printed, "noise sd") == pytest.approx([0.1], abs=0.02)
    assert "result is on mps:0 in torch.float64" in printed
    assert figures(printed, "try next") == pytest.approx([0.3], abs=0.03)


@pytest.mark.skipif(TORCH < 5, reason="this torch has no autocast on mps")
def test_mixed_precision(follow):
    printed, concerns = follow("mixed-precision")
    assert "The network ran on mps:0 in torch.float16" in printed and not concerns
    assert 0.09 < figures(printed, "Held-out error")[0] < 0.16
