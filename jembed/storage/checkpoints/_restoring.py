"""Checks a checkpoint or a delta against a model, so that an error comes before any change."""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jembed._blocks import _precision, _processes
from jembed._blocks._digests import Tally
from jembed._blocks._table_rows import HAS_ROW, ROWS, Block, TableRows
from jembed.storage import _origins, _progress
from jembed.storage._inventory import Inventory
from jembed.storage._origins import Origin
from jembed.storage.checkpoints import _block_files, _dense
from jembed.storage.checkpoints._manifest import BlockFile, CheckpointError, Manifest, damaged

T = TypeVar("T")
_BLOCKS_AHEAD = 3


class Restoring:
    def __init__(
        self, path: Path, manifest: Manifest, inventory: Inventory, with_optimizer: bool
    ) -> None:
        self.path, self.manifest, self.inventory = path, manifest, inventory
        self.folder = path / manifest.folder_name
        self._with_optimizer = with_optimizer
        self.counts: collections.Counter[str] = collections.Counter()
        """How many rows of each table `check` has read."""
        self._kept: dict[str, list[Block]] = {}
        # Rounded rows cannot show later what they were. Of several processes, none reads them all.
        is_whole = manifest.kind == "checkpoint" and jax.process_count() == 1
        self._tallies = {
            name: Tally(saved.spec.precision, table.spec.precision)
            for name, saved in manifest.tables.items()
            if is_whole and (table := inventory.tables.get(name)) and table.is_frozen
        }

    def check(self) -> None:
        """Reads all that this process will need once."""
        self._check_fits()
        if jax.process_index() == 0:
            _dense.verify(self.folder, self.manifest)
        with _progress.shown(f"Checking {self.path.name}", self.manifest.num_rows) as counting:
            for name, table in self.inventory.tables.items():
                table.check()
                blocks: Iterable[Block] = self.blocks(name, tally=self._tallies.get(name))
                if self.manifest.kind == "delta" and table.is_frozen:
                    self._kept[name] = blocks = list(blocks)  # Lookups then never wait for a file.
                num_rows = table.spec.num_rows
                for ids, _ in counting(blocks):
                    self.counts[name] += ids.size
                    if num_rows is not None and ((ids < 0) | (ids >= num_rows)).any():
                        raise damaged(self.path, f"table {name!r} has a row that is out of range")

    def replace_all(self, action: str) -> None:
        """Sets all the tables and the arrays of the inventory."""
        inventory, manifest, put_arrays = self.inventory, self.manifest, self.load_arrays()
        with (
            _origins.changing(inventory, inventory.tables, manifest.identity),
            _progress.shown(f"{action} {self.path.name}", self.counts.total()) as counting,
        ):
            for name, table in inventory.tables.items():
                table.reserve(self.counts[name])
                table.replace(counting(self.blocks(name)), manifest.tables[name].notes)
            put_arrays()
            self._note_origins()

    def _note_origins(self) -> None:
        origins, manifest = {}, self.manifest
        for name, table in self.inventory.tables.items():
            table.note_save(manifest.identity)
            saved, tally = manifest.tables[name], self._tallies.get(name)
            origins[name] = Origin(
                saves=frozenset({manifest.identity, *saved.saves}),
                digests=frozenset([*saved.digests, *([tally.source] if tally else [])]),
                passed=frozenset(manifest.passed),
                stored=tally.stored.rows if tally else None,
            )
        _origins.record(self.inventory, origins)

    def load_arrays(self) -> Callable[[], None]:
        """Reads the arrays that are not rows. The function that it returns puts them in place."""
        with _processes.all_or_none():
            values = _dense.load(self.folder, self.manifest, self.inventory.arrays)
            if self.inventory.is_being_served():
                self._check_can_guard(values)

        def put() -> None:
            for name, value in values.items():
                self.inventory.arrays[name].set(value)

        return put

    def _check_can_guard(self, values: dict[str, Any]) -> None:
        """Only an array in a variable can be kept from other threads while the model changes."""
        for name, leaf in self.inventory.arrays.items() if self.manifest.kind == "delta" else ():
            old = leaf.get()
            is_guarded = leaf.variable is not None and not isinstance(old, bool | int | float)
            if not is_guarded and not np.array_equal(old, values[name], equal_nan=True):
                raise CheckpointError(
                    f"{self.path} changes {name}, which is not an array in an nnx.Variable, so a"
                    " request on another thread could combine its old value with the new rows."
                    " Make it one, in the trainer and in the server."
                )

    def blocks(
        self, name: str, files: Iterable[BlockFile] | None = None, tally: Tally | None = None
    ) -> Iterator[Block]:
        """As the model's table takes them. By default, those that this process needs."""
        if files is None and name in self._kept:
            yield from self._kept[name]
            return
        saved, table = self.manifest.tables[name], self.inventory.tables[name]
        kept = {ROWS, HAS_ROW, *table.spec.state}
        if not self._with_optimizer:
            kept -= table.spec.optimizer_state.keys()
        fields = {field: kind for field, kind in saved.spec.fields.items() if field in kept}
        if files is None:
            files = (file for file in saved.blocks if self._is_needed(table, file))
        for block in read_ahead(lambda f: _block_files.read_block(self.folder, f, fields), files):
            if HAS_ROW in block.arrays and HAS_ROW not in table.spec.state:
                block = block.select(block.arrays.pop(HAS_ROW))
            converted = _precision.convert(block, saved.spec, table.spec, f"table {name!r}")
            if tally is not None:
                tally.add(block, converted)
            yield converted

    def removed_keys(self, name: str) -> list[np.ndarray]:
        files = self.manifest.tables[name].removed
        return [_block_files.read_block(self.folder, file, {}).ids for file in files]

    def _is_needed(self, table: TableRows, file: BlockFile) -> bool:
        # A delta's writes may be collective, so every process makes them all.
        if jax.process_count() == 1 or self.manifest.kind == "delta":
            return True
        return table.wants(_block_files.read_ids(self.folder, file))

    def _check_fits(self) -> None:
        manifest, tables, arrays = self.manifest, self.inventory.tables, self.inventory.arrays
        if self._with_optimizer and not manifest.has_optimizer:
            raise self._misfit("it was saved without an optimizer. Restore the model alone")
        self._check_names("table", manifest.tables, tables)
        manifest.check_is_complete(self.path)
        for name, table in tables.items():
            saved = manifest.tables[name].spec
            precision = saved.precision if table.is_frozen else table.spec.precision
            found = (table.spec.num_rows, table.spec.features, precision)
            if found != (saved.num_rows, saved.features, saved.precision):
                raise self._misfit(f"table {name!r} was saved as {saved}, but is {table.spec}")
            notes, is_delta = manifest.tables[name].notes, manifest.kind == "delta"
            if saved.leaves_rows_out and not table.has_initial_values(notes, own_seed=is_delta):
                first = ", and restore the checkpoint first" * is_delta
                raise self._misfit(
                    f"it has only the trained rows of table {name!r}, and this table gives the"
                    f" others other values. Use the embedding_init that it was saved with{first}"
                )
            states = saved.optimizer_state, table.spec.optimizer_state
            if self._with_optimizer and states[0] != states[1]:
                raise self._misfit(
                    f"table {name!r} was saved with {_describe_state(states[0])}, but its optimizer"
                    f" has {_describe_state(states[1])}. Use the same rule, or restore the model"
                    " alone"
                )
        roots = ("model.", "optimizer.") if self._with_optimizer else ("model.",)
        self._check_names("array", [n for n in manifest.arrays if n.startswith(roots)], arrays)
        for name, leaf in arrays.items():
            (shape, dtype), was = _dense.type_of(leaf.get(), name), manifest.arrays[name]
            if (shape, dtype) != was[:2]:
                raise self._misfit(
                    f"{name} was saved as {was.dtype}{list(was.shape)}, but is {dtype}{list(shape)}"
                )

    def _check_names(self, what: str, saved: Collection[str], found: Collection[str]) -> None:
        causes = []
        if missing := sorted(set(found) - set(saved)):
            causes.append(f"it lacks the {what} {_some(missing)}")
        if spare := sorted(set(saved) - set(found)):
            causes.append(f"it has the {what} {_some(spare)}, which is not here")
        if causes:
            raise self._misfit(", and ".join(causes))

    def _misfit(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path} does not fit this model: {cause}.")


def _describe_state(fields: dict[str, Any]) -> str:
    described = [f"{name} ({dtype}{list(shape)})" for name, (shape, dtype) in fields.items()]
    return f"the state {', '.join(described)}" if fields else "no state"


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + f" and {len(names) - 5:,} more" * (len(names) > 5)


def read_ahead(read: Callable[[Any], T], files: Iterable[Any]) -> Iterator[T]:
    with ThreadPoolExecutor(_BLOCKS_AHEAD, "jembed-restore") as threads:
        waiting: collections.deque[Future[T]] = collections.deque()
        for file in files:
            waiting.append(threads.submit(read, file))
            if len(waiting) > _BLOCKS_AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
