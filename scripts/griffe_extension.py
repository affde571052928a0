"""Tells mkdocstrings, which reads the source without running it, what the source does not say."""

from collections.abc import Iterator

import griffe


def classes_of(module: griffe.Module) -> Iterator[griffe.Class]:
    for member in module.members.values():
        if isinstance(member, griffe.Module):
            yield from classes_of(member)
        elif isinstance(member, griffe.Class):
            yield member


class Jembed(griffe.Extension):
    def __init__(self, returned_classes: list[str]) -> None:
        self.returned_classes = returned_classes

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        # These are not exported, and the pages should not depend on which file has them.
        for name in self.returned_classes:
            (found,) = (each for each in classes_of(pkg) if each.name == name)
            pkg.set_member(name, griffe.Alias(name, found))
        # Flax makes a dataclass of each Linen module.
        dataclass = griffe.ExprName("dataclasses.dataclass")
        for each in classes_of(pkg):
            bases = (base for cls in (each, *each.mro()) for base in cls.bases)
            if any(getattr(base, "canonical_path", base) == "flax.linen.Module" for base in bases):
                each.decorators.append(griffe.Decorator(dataclass, lineno=None, endlineno=None))
