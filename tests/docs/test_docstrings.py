"""Each name in the reference has a whole docstring, with an example that runs."""

import doctest
import functools
import inspect
import re
import sys
import textwrap
from pathlib import Path

import jax
import pytest

import jembed

STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
PAGES = sorted((Path(__file__).parents[2] / "docs/reference").glob("*.md"))
# Each name that mkdocstrings is to show, with its options.
ENTRIES = {
    name: options
    for page in PAGES
    for name, options in re.findall(r"(?m)^::: (\S+)\n((?: .*\n)*)", page.read_text("utf-8"))
}


def members_of(options):
    listed = re.search(r"members: \[([^]]*)\]", options)
    return re.findall(r"\w+", listed[1]) if listed else []


NAMES = [
    name + suffix
    for name, options in ENTRIES.items()
    for suffix in ("", *(f".{member}" for member in members_of(options)))
]


def find(name):
    _, first, *rest = name.split(".")
    if hasattr(jembed, first):
        return functools.reduce(getattr, [first, *rest], jembed)
    # It is a class that jembed only returns. The planner is imported on first use.
    _ = jembed.sharding.plan
    modules = [module for path, module in sys.modules.items() if path.startswith("jembed.")]
    (cls,) = {vars(module)[first] for module in modules if first in vars(module)}
    return functools.reduce(getattr, rest, cls)


def signature_of(name):
    """How users call `name`, or None if they do not."""
    value = find(name)
    if isinstance(value, property) or "merge_init_into_class: false" in ENTRIES.get(name, ""):
        return None
    # The metaclass of an NNX class takes (*args, **kwargs).
    signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    parameters = [p for p in signature.parameters.values() if p.name != "self"]
    return signature.replace(parameters=parameters)


def sections_of(name):
    """The sections of a Google-style docstring by title. The text before them is under ""."""
    docstring = inspect.cleandoc(find(name).__doc__ or "")
    titles = r"^(Args|Attributes|Returns|Yields|Raises|Examples):\n"
    text, *rest = re.split(titles, docstring, flags=re.MULTILINE)
    bodies = (textwrap.dedent(body).strip() for body in rest[1::2])
    return {"": text.strip(), **dict(zip(rest[::2], bodies, strict=True))}


def entries_of(section):
    """The `name: description` entries of a section."""
    entries = (entry.partition(": ") for entry in re.split(r"\n(?=\S)", section) if entry)
    return {name: description.strip() for name, _, description in entries}


@pytest.mark.parametrize("name", NAMES)
def test_the_docstring_is_complete(name):
    sections, signature = sections_of(name), signature_of(name)
    summary = sections[""].split("\n\n")[0]
    assert summary.endswith(".") and "\n" not in summary, "it needs a summary of one line"
    examples = doctest.DocTestParser().get_examples(sections.get("Examples", ""))
    assert any(example.want for example in examples), "it needs an example that shows a result"
    if signature is None:
        return
    arguments = entries_of(sections.get("Args", ""))
    expected = [STARS.get(p.kind, "") + p.name for p in signature.parameters.values()]
    assert list(arguments) == expected
    assert all(arguments.values())
    if not inspect.isclass(find(name)):
        has_result = signature.return_annotation not in (None, "None")
        assert bool(sections.get("Returns") or sections.get("Yields")) == has_result


@pytest.mark.standard_promotion
@pytest.mark.parametrize("name", NAMES)
def test_the_example_runs(name):
    text = sections_of(name).get("Examples", "")
    test = doctest.DocTestParser().get_doctest(text, {"__name__": "example"}, name, None, None)
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    with jax.numpy_rank_promotion("allow"):
        failed = runner.run(test, out=report.append).failed
    if failed:
        pytest.fail("".join(report), pytrace=False)


def test_every_public_name_is_in_the_reference():
    for module in (jembed, jembed.linen, jembed.optim, jembed.sharding):
        for name in module.__all__:
            if not inspect.ismodule(getattr(module, name)):
                assert f"{module.__name__}.{name}" in ENTRIES, "add it to a page of docs/reference"


def test_the_first_page_of_the_reference_links_to_every_name():
    (index,) = (page for page in PAGES if page.stem == "index")
    assert set(re.findall(r"\]\[(jembed\S+)\]", index.read_text("utf-8"))) == set(ENTRIES)
