"""The type that marks a parameter as a table."""

from typing import Any

from flax import nnx

from jembed._kernel_types import Window


class TableParam(nnx.Param):
    """A [rows, features] parameter that `jembed.Optimizer` updates with its `sparse` rule."""


def windows_of(param: Any) -> dict[str | None, Window]:
    """The tables that a parameter holds, by name. A collection stacks several in one."""
    names_and_sizes = param.get_metadata().get("tables") or ((None, param.shape[-2]),)
    windows, first_row = {}, 0
    for name, num_rows in names_and_sizes:
        windows[name] = Window(first_row, num_rows)
        first_row += num_rows
    return windows
