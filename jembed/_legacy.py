"""Lets pickles find the classes and functions that have moved since they were written."""

import importlib
import sys
import types
from typing import Any

_MOVED = {
    "_core": ("kernel_types", "offload_options", "sealed", "warnings"),
    "_ids": ("bags", "keys", "slots", "split_keys"),
    "_primitives": ("quantized",),
    "_tables": ("first_values", "layout", "placement", "table", "table_param"),
    "_ops": ("packing",),
    "_autodiff": ("sparse_grad",),
    "optim": ("assignment", "tree_optimizer"),
    "_nn": ("collection", "modules", "optimizer", "pinned"),
}
"""By package, the modules that were `jembed._NAME` in 0.1.0."""
_MOVED_ALONE = {
    "Group": "_ids._packed",
    "KeyIndex": "_tables._key_index",
    "PackedFeatures": "_ids._packed",
    "TableStack": "_tables._leaves",
}


class _OldModule(types.ModuleType):
    def __init__(self, name: str, package: str) -> None:
        super().__init__(f"jembed._{name}")
        self._successor = f"{package}._{name}"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that walk over all modules must not meet one file twice.
            raise AttributeError(name)
        module = importlib.import_module(f"jembed.{_MOVED_ALONE.get(name, self._successor)}")
        return getattr(module, name)


def install() -> None:
    for package, names in _MOVED.items():
        for name in names:
            sys.modules[f"jembed._{name}"] = _OldModule(name, package)
