"""The build asks each Python for a jaxlib that it has."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())


@pytest.mark.parametrize(
    ("python", "expected"),
    [("3.11", "==0.10.2"), ("3.14", "==0.10.2"), ("3.15", "==0.11.1"), ("3.16", "")],
)
def test_the_build_takes_the_oldest_jaxlib_of_each_python(python, expected):
    requirements = map(Requirement, PROJECT["build-system"]["requires"])
    jaxlibs = [each for each in requirements if each.name == "jaxlib"]
    (chosen,) = (each for each in jaxlibs if each.marker.evaluate({"python_version": python}))
    assert str(chosen.specifier) == expected
