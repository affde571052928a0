"""Keeps the gradient of a replicated table sparse through shard_map and its psum."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from jembed import _entries
from jembed._kernel_types import Entries
from jembed._varying import vary_along, varying_axes


def gather_entries(entries: Entries, axes: tuple) -> Entries:
    """The psum of a gradient: every shard's entries, on every shard."""

    def gather(array: Array) -> Array:
        return lax.all_gather(vary_along(array, axes), axes, to="invarying")

    return _entries.flatten(jax.tree.map(gather, entries))


def is_replicated(spec: PartitionSpec) -> bool:
    return not any(spec) and not spec.unreduced and not spec.reduced


def varying_at_most(zero: Array, allowed: frozenset = frozenset()) -> Array:
    """The same zero, typed as equal on all shards along the other axes."""
    axes = tuple(sorted(varying_axes(zero) - allowed, key=str))
    return lax.pmin(zero, axes) if axes else zero


def map_like(eqn: JaxprEqn, body: Callable[..., tuple[list, Any]]) -> Callable:
    """The shard_map `eqn` around another body, whose second result is replicated."""
    params = eqn.params
    return jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=(list(params["out_specs"]), PartitionSpec()),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
