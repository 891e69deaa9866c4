import re
import runpy

import pytest
from helpers import ROOT, builds_log_ndtr, command, run, script

OUTSIDE_THE_SITE = sorted(ROOT.glob("*.md"))  # MkDocs checks the links of the others
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    if page.parent.name != "recipes"  # test_recipes.py runs those
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    )
]


def test_the_generated_pages_are_current():
    for path, page in runpy.run_path(str(ROOT / "scripts/generate_docs.py"))["PAGES"].items():
        assert path.read_text("utf-8") == page(), "run generate_docs.py"


@pytest.mark.slow
@pytest.mark.simulator
@builds_log_ndtr
def test_the_readme_shows_what_its_example_prints(tmp_path):
    readme = (ROOT / "README.md").read_text("utf-8")
    code, shown = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", readme, re.DOTALL).groups()
    done = command(script(tmp_path / "train.py", code).name, cwd=tmp_path)
    assert done.stdout + done.stderr == shown


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES)
def test_examples_run(code):
    assert "Warning" not in run(code).stderr


@pytest.mark.parametrize("page", OUTSIDE_THE_SITE, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub("[`']", "", h.lower()).replace(" ", "-") for h in headings]
