"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import jax
import pytest
from peers import peer

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
ANY_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
PAGES_WITH_CODE = [page for page in PAGES if CODE_BLOCK.search(page.read_text(encoding="utf-8"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def prose_of(page):
    return ANY_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """The anchors that both GitHub and MkDocs give to the page's headings, and explicit ones."""
    prose = prose_of(page)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    slugs = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
    return slugs | set(re.findall(r'<a (?:id|name)="([^"]+)"', prose))


@pytest.mark.standard_promotion
@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=name_of)
def test_the_code_runs(page):
    text, names = page.read_text(encoding="utf-8"), {"__name__": page.stem}
    for block in CODE_BLOCK.finditer(text):
        if "import torchrec" in block[1]:
            peer("torchrec")
        code = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        with jax.numpy_rank_promotion("allow"):
            exec(compile(code, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_first_page_lists_every_guide():
    index = prose_of(ROOT / "docs/index.md")
    for page in ROOT.glob("docs/how-to/*.md"):
        assert f"](how-to/{page.name})" in index, page.name
