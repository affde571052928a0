"""A served model at one save, and the step from there to the next."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jembed._blocks._digests import Digest, digest_of
from jembed._blocks._leaves import Leaf
from jembed._blocks._table_rows import TableRows
from jembed._serving._programs import type_of
from jembed._serving._request_sizes import Sizes
from jembed._serving._served_rows import Commit
from jembed._serving._stacks import Stack
from jembed.storage._inventory import Inventory
from jembed.storage._origins import Origin, Standing
from jembed.storage.checkpoints import _dense
from jembed.storage.checkpoints._checkpoints import read_manifest
from jembed.storage.checkpoints._manifest import Manifest
from jembed.storage.checkpoints._restoring import Restoring
from jembed.storage.deltas._chain import check_follows


@dataclasses.dataclass(frozen=True)
class Version:
    number: int
    identity: str
    extra: Any
    stacks: Sequence[Stack]
    origins: Mapping[str, Origin]
    leaves: Mapping[str, Leaf]
    """The types of the dense arrays, as saves have them."""
    dense: Sequence[Array]
    is_checked: bool = False
    """Whether all of a mapped file has been, so that the programs need not check their pages."""
    programs: dict[Sizes, Callable] = dataclasses.field(default_factory=dict)
    arrays: tuple = ()
    """What the programs take. A commit may replace a device's array, so this is set after it."""

    def committed(self) -> "Version":
        rows = (array for stack in self.stacks for array in stack.arrays)
        return dataclasses.replace(self, arrays=(*rows, *self.dense))

    @property
    def stack_types(self) -> list[list[jax.ShapeDtypeStruct]]:
        return [[*map(type_of, stack.arrays)] for stack in self.stacks]

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [*(each for own in self.stack_types for each in own), *map(type_of, self.dense)]


def first_version(
    folder: Path, manifest: Manifest, stacks: Sequence[Stack], device: Any
) -> Version:
    sharding, leaves = jax.sharding.make_single_device_sharding(device), {}
    for name, (shape, dtype, _) in manifest.arrays.items():
        impl = manifest.program["random_keys"].get(name)
        kind = jnp.dtype(dtype) if impl is None else jax.random.key_dtype(impl)
        leaves[name] = _leaf(jax.ShapeDtypeStruct(shape, kind, sharding=sharding))
    _dense.verify(folder, manifest)
    origins = {
        name: Origin(frozenset(saved.saves), frozenset(saved.digests), frozenset(manifest.passed))
        for name, saved in manifest.tables.items()
    }
    dense = _load_dense(folder, manifest, leaves)
    return Version(0, manifest.identity, manifest.extra, stacks, origins, leaves, dense).committed()


def _leaf(kind: jax.ShapeDtypeStruct) -> Leaf:
    return Leaf(lambda: kind, lambda _: None)


def _load_dense(folder: Path, manifest: Manifest, leaves: Mapping[str, Leaf]) -> list[Array]:
    values = _dense.load(folder, manifest, leaves).values()
    return jax.block_until_ready([*map(without_key_type, values)])


def without_key_type(array: Any) -> Any:
    return jax.random.key_data(array) if is_random_key(array) else array


def is_random_key(value: Any) -> bool:
    return jnp.issubdtype(getattr(value, "dtype", int), jax.dtypes.prng_key)


class _Known(Standing):
    """A server owns its rows, so it knows which save they are from."""

    unfinished, is_proven = None, True

    def __init__(self, table: TableRows, origin: Origin) -> None:
        self._table, self._origin = table, origin

    @functools.cached_property
    def digest(self) -> Digest:
        own = (d for d in self._origin.digests if d.precision == self._table.spec.precision)
        return next(own, None) or digest_of(self._table)

    def origin(self, *, trusts_store: bool = False) -> Origin:
        return self._origin


def after_delta(old: Version, path: Path) -> tuple[Version, list[Commit]]:
    """Reads and checks all of the delta. `old` answers as before until the commits run."""
    manifest = read_manifest(path, "delta")
    tables: dict[str, TableRows] = {n: t for stack in old.stacks for n, t in stack.tables()}
    delta = Restoring(path, manifest, Inventory(tables, {**old.leaves}, None, {}, []), False)
    delta.check()
    _, passed = check_follows(delta, {n: _Known(t, old.origins[n]) for n, t in tables.items()})
    blocks = {name: list(delta.blocks(name)) for name in tables}
    removed = {name: delta.removed_keys(name) for name in tables}
    dense = _load_dense(delta.folder, manifest, old.leaves)
    changed = [stack.changed(blocks, removed) for stack in old.stacks]
    origins = {
        name: Origin(frozenset({manifest.identity}), frozenset(saved.digests), passed)
        for name, saved in manifest.tables.items()
    }
    number = old.number + (manifest.identity != old.identity)
    new = Version(
        number, manifest.identity, manifest.extra, [stack for stack, _ in changed], origins,
        old.leaves, dense, old.is_checked,
    )  # fmt: skip
    return new, [commit for _, commits in changed for commit in commits]
