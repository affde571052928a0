"""What marks a parameter as a table."""

from typing import Any

from flax import nnx
from flax.nnx.bridge.wrappers import current_linen_module
from jax import Array

from jembed import _legacy
from jembed._core._kernel_types import Window
from jembed._core._values import value_of
from jembed._pickled import pickled
from jembed._tables._readers import Guarded

Windows = dict[str | None, Window]
KIND = "table_kind"
"""The key of the metadata that names a variable's `TableKind`."""

# Storage notes which save a table is at, under a weak reference to its variable.
WEAK_SLOT = () if hasattr(nnx.Variable, "__weakref__") else ("__weakref__",)


class TableParam(nnx.Param):
    """The `nnx.Param` that holds a table, which `jembed.Optimizer` updates with its `sparse` rule.

    `param[...]` is the table, of shape `[rows, features]` and in the order of its ids. If the table
    is sharded, the parameter's own value is a `ShardedTable`. The parameter of an offloaded table
    is only its cache, and indexing it raises a `TypeError`.

    Use the class as an NNX filter, to select the tables or to leave them out.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> from flax import nnx
        >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
        >>> model.bias = nnx.Param(jnp.zeros(2))
        >>> list(nnx.state(model, jembed.TableParam))
        ['item']
        >>> model.item.embedding[...].shape
        (3, 2)
    """

    __slots__ = WEAK_SLOT

    def __jax_array__(self) -> Array:
        return self[...]

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        _legacy.name_kind(self, KIND)

    def __setitem__(self, index: Any, value: Any) -> None:
        if (assigned := value_of(self.get_value()).assign(index, value)) is None:
            return super().__setitem__(index, value)
        return self.set_value(assigned)


def new_param(value: Any, **metadata: Any) -> Any:
    """A table's parameter. `nnx.bridge.to_linen` puts only a plain `Param` among "params"."""
    return (TableParam if current_linen_module() is None else nnx.Param)(value, **metadata)


def offloaded_of(param: nnx.Variable) -> Any:
    """The `OffloadedTable` whose cache `param` is, or None."""
    return param.get_metadata("offloaded", None)


@pickled
class FrozenTable(Guarded):
    """A table of `quantize` or `for_serving`. It is no `Param`, so nothing trains it."""

    __slots__ = WEAK_SLOT

    def __jax_array__(self) -> Array:
        return value_of(self[...]).decode()


def check_can_have_layers(variable: nnx.Variable) -> None:
    """A cache serves one table, so the layers that `scan` or `vmap` stacks cannot share it."""
    if variable.get_metadata(KIND, "pinned_host") == "pinned_host":
        return
    if len(shape := getattr(variable.get_raw_value(), "shape", ())) > 2:
        raise ValueError(
            f"a table with a cache was stacked to the shape {shape}, by scan or vmap. Make a table"
            " for each layer, or one for all of them, and look it up before the scan."
        )


def windows_of(shape: tuple[int, ...], stacked: tuple[tuple[str, int], ...] | None) -> Windows:
    """The tables in an array by name. One that has the array to itself has no name."""
    if stacked is None:
        return {None: Window(0, shape[0] if shape else 0)}
    windows: Windows = {}
    first_row = 0
    for name, num_rows in stacked:
        windows[name] = Window(first_row, num_rows)
        first_row += num_rows
    return windows
