"""`save` and `restore`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jembed._core._paths import PathLike, as_path
from jembed.storage import _dense, _manifest, _origins, _processes
from jembed.storage._inventory import Inventory, take_inventory
from jembed.storage._manifest import CheckpointError, Kind, Manifest, SavedTable
from jembed.storage._restoring import Restoring
from jembed.storage._saving import Piece, Saving


class Checkpoint:
    """Says what the checkpoint or the delta at `path` holds, without reading its rows."""

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self._saving: Saving | None = None
        self._manifest = read_manifest(self.path)

    @property
    def batches(self) -> int | None:
        """How many batches `prefetch` had yielded for training; None if it was not used."""
        return self._manifest.batches

    @property
    def extra(self) -> Any:
        return self._manifest.extra

    @property
    def tables(self) -> Mapping[str, int]:
        """How many rows it holds of each table, by name. It waits for a save to end."""
        self.wait()
        tables = self._manifest.tables.items()
        return {name: sum(file.num_rows for file in table.blocks) for name, table in tables}

    def wait(self) -> None:
        """Returns when a save in the background is complete and on disk, or raises its error."""
        if self._saving is not None:
            self._saving.wait()

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r})"


def save(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    extra: Any = None,
    background: bool = False,
) -> Checkpoint:
    """Saves a model and its optimizer to the folder `path`, whole or not at all.

    Tables are streamed as logical rows under their names, so the checkpoint does not depend on
    their placement. One that is already at `path` stays until this one is complete. In a job of
    several processes, all call this, with a folder that they share.

    Args:
        model: an NNX module.
        optimizer: its `Optimizer`.
        extra: anything that JSON takes, which `restore` returns.
        background: returns as soon as the model may be trained again, and leaves the disk to a
            thread. An error then comes from the result's `wait`, or from the next save or restore.
    """
    path, inventory = as_path(path), take_inventory(model, optimizer)
    origins = {name: each.origin() for name, each in _origins.standings_of(inventory).items()}
    pieces = (
        Piece(name, "blocks", block)
        for name, table in inventory.tables.items()
        for block in table.share()
    )
    tables = {name: SavedTable(t.spec, t.notes()) for name, t in inventory.tables.items()}
    for name, origin in origins.items():
        if origin is not None:
            tables[name].saves, tables[name].digests = sorted(origin.saves), sorted(origin.digests)
    return write(
        path, "checkpoint", inventory, tables, pieces, has_optimizer=optimizer is not None,
        extra=extra, follows=None, passed=sorted(_origins.passed_by(inventory, origins.values())),
        background=background,
    )  # fmt: skip


def restore(path: PathLike, model: Any, optimizer: Any = None) -> Any:
    """Sets a model and its optimizer, in place, to what `save` saved. Returns its `extra`.

    The tables may have any placement, and both may come from `nnx.eval_shape`. A table from
    `quantize` or `for_serving` takes rows of any precision. Once the model has begun to change,
    Ctrl-C waits until it is whole.

    Raises:
        FileNotFoundError: if no save to `path` has finished.
        CheckpointError: if it is damaged or does not fit. The model is then as it was.
    """
    restoring = checked(path, "checkpoint", model, optimizer)
    inventory, manifest = restoring.inventory, restoring.manifest
    put_arrays = restoring.load_arrays()
    with _origins.changing(inventory, inventory.tables, manifest.identity):
        for name, table in inventory.tables.items():
            table.reserve(restoring.counts[name])
            table.replace(restoring.blocks(name), manifest.tables[name].notes)
        put_arrays()
        _origins.record(inventory, {name: restoring.origin(name) for name in inventory.tables})
    return restoring.manifest.extra


def read_manifest(path: Path) -> Manifest:
    Saving.wait_for_latest()
    return _manifest.read(path)


def write(
    path: Path,
    kind: Kind,
    inventory: Inventory,
    tables: dict[str, SavedTable],
    pieces: Iterable[Piece],
    *,
    has_optimizer: bool,
    extra: Any,
    follows: str | None,
    passed: list[str],
    background: bool,
) -> Checkpoint:
    _dense.orbax()
    Saving.wait_for_latest()
    for name, table in inventory.tables.items():
        if not table.has_values:
            raise TypeError(f"table {name!r} has no values. Save it outside jit and eval_shape.")
    entries, tree = _dense.describe(inventory.arrays)
    if tree:
        _dense.check_path(path)
    manifest = Manifest(
        kind, identity="", generation=1, tables=tables, arrays=entries, arrays_checksum=0,
        has_optimizer=has_optimizer, batches=inventory.batches,
        extra=_manifest.checked_extra(extra), follows=follows, passed=passed,
    )  # fmt: skip
    checkpoint = object.__new__(Checkpoint)
    checkpoint.path, checkpoint._manifest = path, manifest
    checkpoint._saving = Saving(checkpoint.path, manifest)
    checkpoint._saving.run(tree, pieces, background)
    return checkpoint


def checked(path: PathLike, kind: Kind, model: Any, optimizer: Any) -> Restoring:
    _dense.orbax()
    path = as_path(path)
    with _processes.all_or_none():
        manifest = read_manifest(path)
        if manifest.kind != kind:
            reader = "restore" if kind == "delta" else "apply_delta"
            raise CheckpointError(f"{path} is a {manifest.kind}. Read it with jembed.{reader}.")
        inventory = take_inventory(model, optimizer)
        restoring = Restoring(path, manifest, inventory, optimizer is not None)
        restoring.check()
    return restoring
