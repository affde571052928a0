"""The names under which jembed's classes and functions are pickled, whichever file defines them.

What is public has its public path. A private part of it has this module's, by way of `pickled`.
So a definition may move freely, but it keeps its name and its fields.
"""

import inspect
from types import ModuleType
from typing import Any, TypeVar

Definition = TypeVar("Definition")

_by_name: dict[str, Any] = {}


def pickled(definition: Definition) -> Definition:
    """Marks a private class or function that is part of something which users can pickle."""
    _name_by(__name__, definition)
    return definition


def publish(package: ModuleType) -> None:
    """Gives the classes and functions that a package exports its path."""
    for name in package.__all__:
        if inspect.isclass(value := getattr(package, name)) or inspect.isfunction(value):
            _name_by(package.__name__, value)


def _name_by(module: str, definition: Any) -> None:
    definition.__module__ = module
    _by_name[definition.__name__] = definition


def __getattr__(name: str) -> Any:
    if name not in _by_name:
        raise AttributeError(f"jembed has nothing to unpickle as {name!r}")
    return _by_name[name]
