import doctest
import inspect

import jax
import pytest

import jembed
from scripts import reference

NAMES = [name for page in reference.PAGES.values() for name in reference.names_on(page)]
STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


@pytest.mark.parametrize("name", NAMES)
def test_the_docstring_is_complete(name):
    sections, signature = reference.sections_of(name), reference.signature_of(name)
    summary = sections[""].split("\n\n")[0]
    assert summary.endswith(".") and "\n" not in summary, "it needs a summary of one line"
    examples = doctest.DocTestParser().get_examples(sections.get("Examples", ""))
    assert any(example.want for example in examples), "it needs an example that shows a result"
    if signature is None:
        return
    arguments = reference.entries_of(sections.get("Args", ""))
    expected = [STARS.get(p.kind, "") + p.name for p in signature.parameters.values()]
    assert list(arguments) == expected
    assert all(arguments.values())
    if not inspect.isclass(reference.find(name)):
        has_result = signature.return_annotation not in (None, "None")
        assert bool(sections.get("Returns") or sections.get("Yields")) == has_result


@pytest.mark.standard_promotion
@pytest.mark.parametrize("name", NAMES)
def test_the_example_runs(name):
    text = reference.sections_of(name).get("Examples", "")
    test = doctest.DocTestParser().get_doctest(text, {"__name__": "example"}, name, None, None)
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    with jax.numpy_rank_promotion("allow"):
        failed = runner.run(test, out=report.append).failed
    if failed:
        pytest.fail("".join(report), pytrace=False)


def test_every_public_name_is_in_the_reference():
    text = "".join(page.read_text(encoding="utf-8") for page in reference.FOLDER.glob("*.md"))
    for module in (jembed, jembed.linen, jembed.optim, jembed.sharding):
        for name in module.__all__:
            if not inspect.ismodule(getattr(module, name)):
                assert f"\n## `{module.__name__}.{name}`\n" in text, "add it to reference.PAGES"


def test_the_reference_is_up_to_date():
    pages = {page.name: page.read_text(encoding="utf-8") for page in reference.FOLDER.glob("*.md")}
    assert pages == reference.generate(), "run scripts/reference.py"
