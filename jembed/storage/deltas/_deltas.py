"""`save_delta`, `apply_delta` and `fold_deltas`."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jembed._blocks import _processes
from jembed._blocks._digests import Digest, digest_of
from jembed._blocks._table_rows import ROWS, Block, TableRows
from jembed._system._paths import PathLike, as_folder
from jembed.storage import _origins
from jembed.storage._inventory import take_inventory
from jembed.storage._origins import Origin
from jembed.storage.checkpoints import _checkpoints, _dense
from jembed.storage.checkpoints._checkpoints import Checkpoint
from jembed.storage.checkpoints._manifest import CALLED, CheckpointError, SavedTable
from jembed.storage.checkpoints._restoring import Restoring
from jembed.storage.checkpoints._saving import Piece, Saving
from jembed.storage.deltas import _chain
from jembed.storage.deltas._changes import changes
from jembed.storage.deltas._history import History, Save

_MOST_INHERITED = 1024
"""How many of the saves that its checkpoint has left behind a delta names."""


def save_delta(
    path: PathLike,
    model: Any,
    *,
    since: PathLike | Sequence[PathLike],
    extra: Any = None,
    background: bool = False,
) -> Checkpoint:
    """Saves the rows that have changed, the keys that have gone, and the model's other arrays.

    A delta has no optimizer state: it is for keeping a serving copy up to date. The changes
    are found from the fingerprints of the rows in `since`. An offloaded table reads only the keys
    that it has written since, and a resident one works out its fingerprints where its rows are.

    Args:
        path: A folder for the delta alone, which is made if need be, or an `etils.epath.Path` in an
            object store.
        model: An NNX module.
        since: The folder of a checkpoint, or a list of one and the deltas that followed it, in
            order.
        extra: Anything that JSON takes, such as the epoch. It is returned when the save is read
            back.
        background: Whether to return as soon as the model may be trained again, and leave the rest
            of the writing to a thread. An error then comes from the result's `wait`, or from the
            next save or restore.

    Returns:
        The delta's `Checkpoint`.

    Raises:
        FileNotFoundError: If there is no finished save at a path of `since`.
        CheckpointError: If `since` is damaged, is out of order or has other tables than the model,
            or `path` holds something other than a delta.
        ValueError: If `since` is empty or includes `path`, or a path is a URL.
        ImportError: If the job has several processes, and `jembed[checkpoint]` is not installed.

    Examples:
        >>> import tempfile
        >>> import jembed
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> base, delta = f"{folder.name}/base", f"{folder.name}/delta"
        >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
        >>> checkpoint = jembed.save(base, model)
        >>> model.item.write([0], [[9.0, 9.0]])
        >>> jembed.save_delta(delta, model, since=base).tables
        {'item': 1}
        >>> folder.cleanup()
    """
    path = as_folder(path)
    with _processes.all_or_none():
        chain = _read_chain(since, path)
        inventory = take_inventory(model, None, chain[0].manifest.arrays)
        _check_has_tables(chain[0], inventory.tables)
    _origins.standings_of(inventory)
    passed = [*chain[0].manifest.passed[-_MOST_INHERITED:], *(s.manifest.identity for s in chain)]
    tables = {
        name: SavedTable(
            dataclasses.replace(table.spec, state={}),
            table.notes() if table.spec.leaves_rows_out else None,
        )
        for name, table in inventory.tables.items()
    }
    pieces = itertools.chain.from_iterable(
        changes(name, table, chain, tables[name]) for name, table in inventory.tables.items()
    )
    return _checkpoints.write(
        path, "delta", inventory, tables, pieces, has_optimizer=False, extra=extra,
        follows=chain[-1].manifest.identity, passed=passed, background=background,
    )  # fmt: skip


def apply_delta(path: PathLike, model: Any) -> Any:
    """Brings a copy of a model up to date with a delta, in place.

    Other threads may go on looking up in a frozen or an offloaded table, and each lookup sees the
    table as it is before the delta or after it. Once the copy has begun to change, Ctrl-C waits
    until it is whole.

    Args:
        path: The delta's folder.
        model: The copy, which may come from `quantize` or `for_serving`. It must be at the last
            save of the delta's `since`, or at this delta already, so a retry is safe.

    Returns:
        The delta's `extra`.

    Raises:
        FileNotFoundError: If no save to `path` has finished.
        CheckpointError: If the delta is damaged, does not fit or is out of order. The model is then
            as it was.
        TypeError: If a table has no values yet. Restore the checkpoint first.

    Examples:
        >>> import tempfile
        >>> import jembed
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> base, delta = f"{folder.name}/base", f"{folder.name}/delta"
        >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
        >>> checkpoint = jembed.save(base, model)
        >>> served = jembed.for_serving(model)
        >>> model.item.write([0], [[9.0, 9.0]])
        >>> saved = jembed.save_delta(delta, model, since=base, extra={"hour": 1})
        >>> jembed.apply_delta(delta, served)
        {'hour': 1}
        >>> served.item([0]).tolist()
        [[9.0, 9.0]]
        >>> folder.cleanup()
    """
    restoring = _checkpoints.checked(path, "delta", model, None)
    tables = restoring.inventory.tables
    for name, table in tables.items():
        if not table.has_values:
            raise TypeError(f"table {name!r} has no values. Restore the checkpoint first.")
    with _processes.all_or_none():
        removed = {name: restoring.removed_keys(name) for name in tables}
    standings = _origins.standings_of(restoring.inventory, _chain.name_of(restoring.manifest))
    before, passed = _chain.check_follows(restoring, standings)
    put_arrays, manifest = restoring.load_arrays(), restoring.manifest
    with _origins.changing(restoring.inventory, tables, _chain.name_of(manifest)):
        origins = {
            name: Origin(
                saves=frozenset({manifest.identity}),
                digests=frozenset(manifest.tables[name].digests),
                passed=passed,
                stored=_update(restoring, name, removed[name], before[name] or Origin()),
            )
            for name in tables
        }
        put_arrays()
        _origins.record(restoring.inventory, origins)
        _origins.record_dense(restoring.inventory, passed)
    return manifest.extra


def fold_deltas(path: PathLike, *, since: Sequence[PathLike]) -> Checkpoint:
    """Writes the checkpoint that a checkpoint and its deltas add up to, without needing a model.

    The result stands in for the whole chain: it can be restored, the next delta applies to it, and
    it can be the start of `since`. As a delta does, it lacks optimizer state and the keys' counts.

    Args:
        path: A folder for the new checkpoint, which is made if need be, or an `etils.epath.Path` in
            an object store.
        since: The folders of a checkpoint and of the deltas that followed it, in order. They are
            not changed.

    Returns:
        The new `Checkpoint`, which has the last delta's `extra`.

    Raises:
        FileNotFoundError: If there is no finished save at a path of `since`.
        CheckpointError: If `since` is damaged or out of order, or `path` holds something other than
            a checkpoint.
        ValueError: If `since` is empty or includes `path`, or a path is a URL.

    Examples:
        >>> import tempfile
        >>> import jembed
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> base, delta, both = (f"{folder.name}/{name}" for name in ("base", "delta", "both"))
        >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
        >>> checkpoint = jembed.save(base, model)
        >>> model.item.write([0], [[9.0, 9.0]])
        >>> saved = jembed.save_delta(delta, model, since=base)
        >>> jembed.fold_deltas(both, since=[base, delta]).tables
        {'item': 3}
        >>> folder.cleanup()
    """
    path = as_folder(path)
    with _processes.all_or_none():
        chain = _read_chain(since, path)
        first, last = chain[0].manifest, chain[-1].manifest
        _dense.verify(chain[-1].folder, last)
    tables = {
        name: SavedTable(
            dataclasses.replace(table.spec, state={}),
            # The seed stays, but no key is said to have been seen in any batch.
            notes=table.notes and {**table.notes, "batches": 0},
            digests=last.tables[name].digests,
            saves=last.tables[name].saves,
        )
        for name, table in first.tables.items()
    }
    histories = {name: History(name, chain) for name in tables if jax.process_index() == 0}
    pieces = (
        Piece(name, "blocks", history.rows(entries))
        for name, history in histories.items()
        for entries in history.entries()
    )
    # It keeps the last save's identity, since it has the same rows.
    arrays = {name: array for name, array in last.arrays.items() if name.startswith("model.")}
    manifest = dataclasses.replace(
        last, kind="checkpoint", generation=1, tables=tables, arrays=arrays, has_optimizer=False,
        follows=None,
    )  # fmt: skip
    complete = {name: t.spec.num_rows or 0 for name, t in tables.items() if t.spec.is_complete}
    Saving(path, manifest, complete).run(chain[-1].folder, pieces, background=False)
    return Checkpoint(path)


def _update(delta: Restoring, name: str, removed: list[np.ndarray], before: Origin) -> int | None:
    """Changes one table, and returns its `Origin.stored`."""
    table, saved = delta.inventory.tables[name], delta.manifest.tables[name]
    if not table.is_frozen:
        table.update(delta.blocks(name), removed)
        return saved.digests[0].rows if saved.digests else None
    if before.stored is None:
        table.update(delta.blocks(name), removed)
        return digest_of(table).rows
    lost = gained = Digest(table.spec.precision)
    for keys in removed:
        lost = lost.plus(Block(keys, {ROWS: table.read(keys)}))

    def counted() -> Iterator[Block]:
        nonlocal lost, gained
        for block in delta.blocks(name):
            lost = lost.plus(Block(block.ids, {ROWS: table.read(block.ids)}))
            gained = gained.plus(block)
            yield block

    table.update(counted(), removed)
    return (before.stored + gained.rows - lost.rows) % 2**64


def _read_chain(since: Any, target: Path) -> list[Save]:
    paths = [*map(as_folder, since if isinstance(since, list | tuple) else [since])]
    if not paths or target.resolve() in [path.resolve() for path in paths]:
        raise ValueError(
            "since must name a checkpoint, and the new save needs a folder of its own."
        )
    chain = [Save(path, _checkpoints.read_manifest(path)) for path in paths]
    if chain[0].manifest.kind != "checkpoint":
        raise CheckpointError(
            f"{paths[0]} is {CALLED[chain[0].manifest.kind]}. Pass the checkpoint and all the"
            " deltas since then as a list."
        )
    for before, after in itertools.pairwise(chain):
        if after.manifest.follows != before.manifest.identity:
            raise CheckpointError(f"{after.path} is not a delta that follows {before.path}.")
    return chain


def _check_has_tables(checkpoint: Save, tables: dict[str, TableRows]) -> None:
    saved = {name: str(table.spec) for name, table in checkpoint.manifest.tables.items()}
    found = {name: str(table.spec) for name, table in tables.items()}
    for name in sorted(saved.keys() | found.keys()):
        if saved.get(name) != found.get(name):
            raise CheckpointError(
                f"table {name!r} is {found.get(name, 'absent')}, but in {checkpoint.path} it is"
                f" {saved.get(name, 'absent')}. Save a whole checkpoint."
            )
        table, notes = tables[name], checkpoint.manifest.tables[name].notes
        if table.spec.leaves_rows_out and not table.has_initial_values(notes, own_seed=True):
            raise CheckpointError(
                f"table {name!r} has another seed or embedding_init than in {checkpoint.path}, so"
                " all its untrained rows differ. Save a whole checkpoint."
            )
