import re
import runpy

import pytest
from helpers import ROOT, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    )
]


def test_the_generated_page_is_current():
    generator = runpy.run_path(str(ROOT / "scripts/generate_docs.py"))
    assert generator["PAGE"].read_text("utf-8") == generator["page"](), "run generate_docs.py"


@pytest.mark.parametrize("code", EXAMPLES)
def test_examples_run(code):
    assert "Warning" not in run(code).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [h.lower().replace("`", "").replace(" ", "-") for h in headings]
