"""Saves the rows that differ from an earlier save, and applies them to a copy of the model.

Changes are found by comparing, so a training step does nothing to keep track of them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jembed.storage import _block_files, _checkpoints, _precision, _processes
from jembed.storage._checkpoints import Checkpoint, PathLike
from jembed.storage._inventory import take_inventory
from jembed.storage._manifest import CheckpointError, Manifest, SavedTable
from jembed.storage._restoring import Restoring, read_ahead
from jembed.storage._saving import Piece
from jembed.storage._tables import HAS_ROW, ROWS, Block, Spec, TableRows

_WITNESSES = 64


class _Save(NamedTuple):
    path: Path
    manifest: Manifest


def save_delta(
    path: PathLike,
    model: Any,
    *,
    since: PathLike | Sequence[PathLike],
    extra: Any = None,
    background: bool = False,
) -> Checkpoint:
    """Saves the rows that have changed, the keys that have gone, and the model's other arrays.

    It reads the tables and `since` once, and keeps about 17 bytes for each row of one table.

    Args:
        since: a checkpoint, or a list of one and the deltas that followed it, in order.

    The other arguments are those of `save`.
    """
    inventory = take_inventory(model)
    with _processes.all_or_none():
        chain = _read_chain(since, _checkpoints.as_path(path), inventory.tables)
    tables = {
        name: SavedTable(dataclasses.replace(table.spec, state={}))
        for name, table in inventory.tables.items()
    }
    pieces = itertools.chain.from_iterable(
        _changes(name, table, chain) for name, table in inventory.tables.items()
    )
    return _checkpoints.write(
        path, "delta", inventory, tables, pieces, has_optimizer=False, extra=extra,
        follows=chain[-1].manifest.identity, background=background,
    )  # fmt: skip


def apply_delta(path: PathLike, model: Any) -> Any:
    """Brings a copy of a model up to date, in place. Returns the delta's `extra`.

    The copy may come from `quantize` or `for_serving`. It must have the rows of the delta's
    `since`, of which a few are checked.

    Raises:
        CheckpointError: if the delta is damaged or does not fit. The model is then as it was.
    """
    restoring = _checkpoints.checked(path, "delta", model, None)
    tables = restoring.inventory.tables
    for name, table in tables.items():
        if not table.has_values:
            raise TypeError(f"table {name!r} has no values. Restore the checkpoint first.")
    with _processes.all_or_none():
        removed = {name: restoring.removed_keys(name) for name in tables}
        witnesses = {
            name: list(restoring.blocks(name, saved.witnesses))
            for name, saved in restoring.manifest.tables.items()
        }
    for name, blocks in witnesses.items():
        for block in blocks:
            _check_witnesses(restoring, name, block)
    put_arrays = restoring.load_arrays()
    for name, table in tables.items():
        table.update(restoring.blocks(name), removed[name])
    put_arrays()
    return restoring.manifest.extra


def _read_chain(since: Any, target: Path, tables: dict[str, TableRows]) -> list[_Save]:
    paths = [*map(_checkpoints.as_path, since if isinstance(since, list | tuple) else [since])]
    if not paths or target.resolve() in [path.resolve() for path in paths]:
        raise ValueError("since must name a checkpoint, and the delta needs a folder of its own.")
    chain = [_Save(path, _checkpoints.read_manifest(path)) for path in paths]
    if chain[0].manifest.kind != "checkpoint":
        raise CheckpointError(
            f"{paths[0]} is a delta. Pass the checkpoint and all the deltas since then as a list."
        )
    for before, after in itertools.pairwise(chain):
        if after.manifest.follows != before.manifest.identity:
            raise CheckpointError(f"{after.path} is not a delta that follows {before.path}.")
    saved = {name: str(table.spec) for name, table in chain[0].manifest.tables.items()}
    found = {name: str(table.spec) for name, table in tables.items()}
    for name in sorted(saved.keys() | found.keys()):
        if saved.get(name) != found.get(name):
            raise CheckpointError(
                f"table {name!r} is {found.get(name, 'absent')}, but in {paths[0]} it is"
                f" {saved.get(name, 'absent')}. Save a whole checkpoint."
            )
    return chain


@functools.cache
def _multipliers(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 2**64, count, np.uint64) | np.uint64(1)


def _fingerprints(rows: np.ndarray) -> np.ndarray:
    """Rows that differ get the same one with a chance of at most 2⁻⁴⁸."""
    words: Any = np.ascontiguousarray(rows).view(np.uint8 if rows.itemsize == 1 else np.uint16)
    return np.einsum("ij,j->i", words, _multipliers(words.shape[1]), dtype=np.uint64)


class _Known:
    """The ids that a chain of saves ends with, in order, and their rows' fingerprints."""

    def __init__(self, name: str, chain: list[_Save]) -> None:
        self.ids, self.prints = np.empty(0, np.int64), np.empty(0, np.uint64)
        for path, manifest in chain:
            table = manifest.tables[name]
            fields = {n: field for n, field in table.spec.fields.items() if n in (ROWS, HAS_ROW)}
            read = functools.partial(_block_files.read_block, path / manifest.folder_name)
            ids, prints = [self.ids[:0]], [self.prints[:0]]
            for block in read_ahead(functools.partial(read, fields=fields), table.blocks):
                block = block.only_rows()
                ids.append(block.ids.copy())  # A view would keep the whole block in memory.
                prints.append(_fingerprints(block.arrays[ROWS]))
            self.latest = np.concatenate(ids)
            gone = [self.latest, *(read(file, {}).ids for file in table.removed)]
            kept = ~np.isin(self.ids, np.concatenate(gone))
            self.ids = np.concatenate([self.ids[kept], self.latest])
            self.prints = np.concatenate([self.prints[kept], *prints])
            if (self.ids[1:] < self.ids[:-1]).any():
                order = np.argsort(self.ids, kind="stable")
                self.ids, self.prints = self.ids[order], self.prints[order]

    def find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of the `ids` it has, and where those are."""
        places = np.searchsorted(self.ids, ids)
        is_known = places < self.ids.size
        is_known[is_known] = self.ids[places[is_known]] == ids[is_known]
        return is_known, places[is_known]


def _changes(name: str, table: TableRows, chain: list[_Save]) -> Iterator[Piece]:
    with _processes.all_or_none():
        known = _Known(name, chain)
    is_recent, is_seen = np.zeros(known.ids.size, bool), np.zeros(known.ids.size, bool)
    is_recent[known.find(known.latest)[1]] = True
    witnesses, waiting, priorities = None, [], np.random.default_rng(0)
    for block in table.share():
        block = block.only_rows()
        is_known, places = known.find(block.ids)
        is_seen[places] = True
        is_same, is_witness = is_known.copy(), is_known.copy()
        is_same[is_known] = known.prints[places] == _fingerprints(block.arrays[ROWS])[is_known]
        # A copy that missed the save before this one is wrong in just these rows.
        is_witness[is_known] = is_recent[places]
        witnesses = _sample(witnesses, block, np.flatnonzero(is_witness & is_same), priorities)
        waiting.append(block.select(~is_same))
        if sum(part.ids.size for part in waiting) >= table.spec.rows_per_block:
            yield Piece(name, "blocks", _join(waiting))
            waiting = []
    if waiting:
        yield Piece(name, "blocks", _join(waiting))
    if witnesses is not None:
        yield Piece(name, "witnesses", witnesses[0])
    if table.spec.num_rows is None:
        is_seen = _processes.merge_bytes(is_seen)
        if jax.process_index() == 0:
            yield Piece(name, "removed", Block(known.ids[~is_seen], {}))


def _sample(
    sample: tuple[Block, np.ndarray] | None, block: Block, places: np.ndarray, rng: Any
) -> tuple[Block, np.ndarray]:
    """Each row draws a number, and those with the least so far are kept."""
    draws = rng.random(places.size)
    least = np.argpartition(draws, _WITNESSES)[:_WITNESSES] if draws.size > _WITNESSES else ...
    block, draws = block.select(places[least]), draws[least]
    if sample is not None:
        block, draws = _join([sample[0], block]), np.concatenate([sample[1], draws])
    order = np.argsort(draws)[:_WITNESSES]
    return block.select(order), draws[order]


def _join(blocks: list[Block]) -> Block:
    rows = np.concatenate([block.arrays[ROWS] for block in blocks])
    return Block(np.concatenate([block.ids for block in blocks]), {ROWS: rows})


def _check_witnesses(restoring: Restoring, name: str, block: Block) -> None:
    table = restoring.inventory.tables[name]
    differs = _differ(table.read(block.ids), block.arrays[ROWS], table.spec)
    if differs.any():
        raise CheckpointError(
            f"row {block.ids[differs.argmax()]:,} of table {name!r} is not as it was in the save"
            f" before {restoring.path}. Apply the deltas in order, or restore the checkpoint first."
        )


def _differ(found: np.ndarray, expected: np.ndarray, spec: Spec) -> np.ndarray:
    ours, theirs = (_precision.as_floats(r, spec).astype(np.float64) for r in (found, expected))
    # Another kind of device may round a code the other way.
    step = 0 if spec.codec is None else np.ptp(theirs, axis=1) / (2**spec.codec.bits - 1)
    is_close = np.isclose(ours, theirs, 0, 1.01 * np.reshape(step, (-1, 1)), equal_nan=True)
    return np.asarray(~is_close.all(axis=1))
