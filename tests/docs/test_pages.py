import functools
import inspect
import re
from pathlib import Path

import jax
import pytest

import jembed

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.standard_promotion
@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK.search(page.read_text())], ids=lambda p: p.name
)
def test_the_code_runs(page):
    text, names = page.read_text(), {"__name__": page.stem}
    for block in CODE_BLOCK.finditer(text):
        code = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        with jax.numpy_rank_promotion("allow"):
            exec(compile(code, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_reference_has_every_name_with_its_arguments_and_defaults():
    rows = dict(
        re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", (ROOT / "docs/api.md").read_text(), re.M)
    )
    parts = {"optim", "linen", "sharding"}
    exports = {*jembed.__all__} - parts
    exports |= {f"{part}.{name}" for part in parts for name in getattr(jembed, part).__all__}
    assert exports <= set(rows)
    for name, documented in rows.items():
        function = functools.reduce(getattr, name.split("."), jembed)
        if not documented:
            continue
        parameters = [
            p for p in inspect.signature(function).parameters.values() if p.name != "self"
        ]
        pairs = re.findall(r"(\w+)(?:=([^,)]+))?", documented)
        assert [p.name for p in parameters] == [argument for argument, _ in pairs], name
        for parameter, (_, default) in zip(parameters, pairs, strict=True):
            if isinstance(parameter.default, int | float | str | None):
                assert default == repr(parameter.default).replace("'", '"'), (name, parameter.name)
