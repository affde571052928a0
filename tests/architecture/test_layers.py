"""Imports point only down the layers, and no file reaches into another."""

import ast
import graphlib
import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.host_only
ROOT = Path(__file__).parents[2]
LINKED = ("cpu_kernels", "pallas_kernels", "sharding")
LAYERS = [
    ("_system", "_pickled", "_legacy"),
    ("_core",),
    ("_ids",),
    ("_kernels", "cpu_kernels", "pallas_kernels"),
    ("_primitives",),
    ("sharding",),
    ("_tables",),
    ("_ops",),
    ("_scoring", "_attention"),
    ("_autodiff",),
    ("optim",),
    ("offload",),
    ("_blocks",),
    ("_kinds",),
    ("_nn", "linen"),
    ("sharding.planner",),
    ("storage",),
    ("_serving", "orbax", "__main__"),
    ("",),
]
# `jembed.sharding.plan` is a public path, so that package exports it on first use.
ALLOWED = {("sharding", "sharding.planner._planner")}
NAMED_TUPLES = {"_replace", "_make", "_fields", "_asdict"}


def read_modules():
    """By their names within the package."""
    own = (Path(folder, name) for folder, _, names in os.walk(ROOT / "jembed") for name in names)
    files = {path.relative_to(ROOT / "jembed"): path for path in own if path.suffix == ".py"}
    files |= {p.relative_to(ROOT): p for name in LINKED for p in (ROOT / name).rglob("*.py")}
    return {
        ".".join(
            part for part in name.with_suffix("").parts if part != "__init__"
        ): path.read_text()
        for name, path in files.items()
    }


def layer_of(module):
    name = "sharding.planner" if module.startswith("sharding.planner") else module.split(".")[0]
    (layer,) = (index for index, names in enumerate(LAYERS) if name in names)
    return layer


def imported_names(tree):
    """Local ones too, as (module, name)."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from ((node.module, alias.name) for alias in node.names)


def imports_in(modules):
    edges = set()
    for module, source in modules.items():
        for parent, name in imported_names(ast.parse(source)):
            if parent.split(".")[0] == "jembed":
                whole, parent = f"{parent}.{name}"[len("jembed.") :], parent[len("jembed.") :]
                edges.add((module, whole if whole in modules else parent))
    return edges - ALLOWED


def upward_imports(modules):
    return sorted(edge for edge in imports_in(modules) if layer_of(edge[0]) < layer_of(edge[1]))


def check_no_cycle(modules):
    sorter = graphlib.TopologicalSorter()
    for module, imported in imports_in(modules):
        sorter.add(module, imported)
    sorter.prepare()


def private_uses(modules):
    """Names with one underscore that a file imports or takes from an object, but lacks."""
    found = []
    for module, source in modules.items():
        nodes = list(ast.walk(tree := ast.parse(source)))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        is_own = lambda node: ast.unparse(node.value) in ("self", "cls", "super()")
        defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        defined |= {
            node.target.id
            for node in nodes
            if isinstance(getattr(node, "annotation", 0), ast.expr)
            and isinstance(getattr(node, "target", 0), ast.Name)
        }
        defined |= {node.attr for node in attributes if is_own(node)}
        names = [node.attr for node in attributes if node.attr not in defined | NAMED_TUPLES]
        names += [
            name
            for parent, name in imported_names(tree)
            if name and parent.startswith("jembed") and f"{parent}.{name}"[7:] not in modules
        ]
        found += [(module, name) for name in names if name[0] == "_" and name[:2] != "__"]
    return sorted(set(found))


MODULES = read_modules()


def test_imports_point_only_down():
    assert len(MODULES) > 100
    assert upward_imports(MODULES) == []


def test_no_files_import_each_other():
    check_no_cycle(MODULES)


def test_no_file_uses_the_private_names_of_another():
    # These two hold all that jembed takes from the insides of Python and JAX.
    compatibility = ("_system._compat", "pallas_kernels.teams._jax_compat")
    assert [use for use in private_uses(MODULES) if use[0] not in compatibility] == []


def test_the_root_has_few_files():
    assert len(list((ROOT / "jembed").glob("*.py"))) <= 8


def test_the_checks_find_what_they_look_for():
    modules = {
        "_core._a": "def f(b):\n    from jembed._ops import _b\n    return b._hidden",
        "_ops._b": "from jembed._core._a import _helper",
    }
    assert upward_imports(modules) == [("_core._a", "_ops._b")]
    assert private_uses(modules) == [("_core._a", "_hidden"), ("_ops._b", "_helper")]
    with pytest.raises(graphlib.CycleError):
        check_no_cycle(modules)
