"""`save` and `restore`."""

import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from jembed._blocks import _processes
from jembed._system._paths import PathLike, as_folder, is_remote
from jembed.storage import _origins, _progress
from jembed.storage._inventory import Inventory, take_inventory
from jembed.storage.checkpoints import _dense, _manifest
from jembed.storage.checkpoints._manifest import CheckpointError, Kind, Manifest, SavedTable
from jembed.storage.checkpoints._restoring import Restoring
from jembed.storage.checkpoints._saving import Piece, Saving


class Checkpoint:
    """Says what a checkpoint or a delta holds, without reading its rows.

    `save` and `save_delta` return one.

    Args:
        path: The folder of the checkpoint or the delta. It is kept as an attribute, an absolute
            `Path`.

    Raises:
        FileNotFoundError: If no save to `path` has finished.
        CheckpointError: If the folder is not a checkpoint or a delta, or its manifest is damaged.

    Examples:
        >>> import tempfile
        >>> import jembed
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
        >>> saved = jembed.save(folder.name, model, extra={"epoch": 3})
        >>> jembed.Checkpoint(folder.name).extra
        {'epoch': 3}
        >>> folder.cleanup()
    """

    def __init__(self, path: PathLike) -> None:
        self.path = as_folder(path)
        self._saving: Saving | None = None
        self._manifest = read_manifest(self.path)

    @property
    def batches(self) -> int | None:
        """How many training batches the latest `prefetch` had yielded at the time of the save.

        It is `None` if no `prefetch` had trained an offloaded table of the model.

        Examples:
            >>> import tempfile
            >>> import jembed
            >>> from flax import nnx
            >>> folder = tempfile.TemporaryDirectory()
            >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
            >>> print(jembed.save(folder.name, model).batches)
            None
            >>> folder.cleanup()
        """
        return self._manifest.batches

    @property
    def extra(self) -> Any:
        """The `extra` that was saved, as JSON gives it back.

        Examples:
            >>> import tempfile
            >>> import jembed
            >>> from flax import nnx
            >>> folder = tempfile.TemporaryDirectory()
            >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
            >>> jembed.save(folder.name, model, extra={"position": (3, 40)}).extra
            {'position': [3, 40]}
            >>> folder.cleanup()
        """
        return self._manifest.extra

    @property
    def tables(self) -> Mapping[str, int]:
        """How many rows it holds of each table, by name. It waits for a background save to end.

        Examples:
            >>> import tempfile
            >>> import jembed
            >>> from flax import nnx
            >>> folder = tempfile.TemporaryDirectory()
            >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
            >>> jembed.save(folder.name, model).tables
            {'item': 3}
            >>> folder.cleanup()
        """
        self.wait()
        return {name: table.num_saved for name, table in self._manifest.tables.items()}

    def wait(self) -> None:
        """Waits until a save in the background is complete and on disk.

        If the save failed, this raises its error. With no save under way, it returns at once.

        Raises:
            OSError: If the save could not be written, for example to a full disk.
            RuntimeError: If another process failed to save, or this process was forked during the
                save.

        Examples:
            >>> import tempfile
            >>> import jembed
            >>> from flax import nnx
            >>> folder = tempfile.TemporaryDirectory()
            >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
            >>> checkpoint = jembed.save(folder.name, model, background=True)
            >>> checkpoint.wait()
            >>> jembed.Checkpoint(folder.name).tables
            {'item': 3}
            >>> folder.cleanup()
        """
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
    """Saves a model and its optimizer to a folder, whole or not at all.

    Each table is streamed under its name, as rows with their ids, so the checkpoint does not depend
    on the table's placement. A checkpoint that is already at `path` stays until this one is
    complete. In a job of several processes, all of them call this, with a folder that they share.

    Args:
        path: A folder, which is made if need be, or an `etils.epath.Path` in an object store.
        model: An NNX module.
        optimizer: The model's `Optimizer`. Leave it out to save the model alone.
        extra: Anything that JSON takes, such as the epoch. It is returned when the save is read
            back.
        background: Whether to return as soon as the model may be trained again, and leave the rest
            of the writing to a thread. An error then comes from the result's `wait`, or from the
            next save or restore.

    Returns:
        The `Checkpoint`.

    Raises:
        CheckpointError: If `path` holds something other than a checkpoint, or another job is saving
            there.
        OSError: If the disk lacks room for the tables, which is known before any is written.
        ValueError: If `path` is a URL, but not an `etils.epath.Path`.
        TypeError: If `extra` is not JSON, or a table has no values, as under `jit` or from
            `nnx.eval_shape`.
        ImportError: If the job has several processes, and `jembed[checkpoint]` is not installed.

    Examples:
        >>> import tempfile
        >>> import jembed
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
        >>> jembed.save(folder.name, model, extra={"epoch": 3}).tables
        {'item': 3}
        >>> folder.cleanup()
    """
    return start_saving(path, model, optimizer, extra, background=background)


def start_saving(
    path: PathLike,
    model: Any,
    optimizer: Any,
    extra: Any,
    *,
    background: bool,
    is_nested: bool = False,
) -> Checkpoint:
    """`save`. It is nested if it runs within a save of Orbax's."""
    path, inventory = as_folder(path), take_inventory(model, optimizer)
    origins = {name: each.origin() for name, each in _origins.standings_of(inventory).items()}
    tables = {
        name: SavedTable(table.spec, table.notes(), setup=inventory.setups[name])
        for name, table in inventory.tables.items()
    }
    for name, origin in origins.items():
        if origin is not None:
            tables[name].saves, tables[name].digests = sorted(origin.saves), sorted(origin.digests)
    specs = [table.spec for table in tables.values()]
    is_known = jax.process_count() == 1 and all(spec.is_complete for spec in specs)
    total = sum(spec.num_rows or 0 for spec in specs) if is_known else None
    with _progress.shown(f"Saving {path.name}", total) as counting:
        pieces = (
            Piece(name, "blocks", block)
            for name, table in inventory.tables.items()
            for block in counting(table.share())
        )
        passed = sorted(_origins.passed_by(inventory, origins.values()))
        return write(
            path, "checkpoint", inventory, tables, pieces, has_optimizer=optimizer is not None,
            extra=extra, follows=None, passed=passed, background=background,
            is_nested=is_nested,
        )  # fmt: skip


def restore(path: PathLike, model: Any, optimizer: Any = None) -> Any:
    """Sets a model and its optimizer, in place, to what `save` saved.

    The tables may have other placements than when they were saved. A table from `quantize` or
    `for_serving` takes rows of any precision. Once the model has begun to change, Ctrl-C waits
    until it is whole.

    Args:
        path: The checkpoint's folder.
        model: An NNX module with the same paths, shapes and dtypes as the saved one. It may come
            from `nnx.eval_shape`.
        optimizer: The model's `Optimizer`, which may come from `nnx.eval_shape` too. Leave it out
            to restore the model alone.

    Returns:
        The `extra` that was saved.

    Raises:
        FileNotFoundError: If no save to `path` has finished.
        CheckpointError: If the checkpoint is damaged or does not fit. The model is then as it was.
        ImportError: If Orbax wrote a part of it, and `jembed[checkpoint]` is not installed.

    Examples:
        >>> import tempfile
        >>> import jembed, numpy as np
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> embed = jembed.Embed(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
        >>> checkpoint = jembed.save(folder.name, embed, extra={"epoch": 3})
        >>> copy = nnx.eval_shape(lambda: jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
        >>> jembed.restore(folder.name, copy)
        {'epoch': 3}
        >>> copy.read([2, 0]).tolist()
        [[5.0, 6.0], [1.0, 2.0]]
        >>> folder.cleanup()
    """
    restoring = checked(path, "checkpoint", model, optimizer)
    restoring.replace_all("Restoring")
    return restoring.manifest.extra


def read_manifest(path: Path, kind: Kind | None = None) -> Manifest:
    Saving.wait_for_latest()
    manifest = _manifest.read(path)
    if kind not in (None, found := manifest.kind):
        reader = {"checkpoint": "restore", "delta": "apply_delta", "export": "Server"}[found]
        raise CheckpointError(f"{path} is {_manifest.CALLED[found]}. Read it with jembed.{reader}.")
    return manifest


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
    is_nested: bool = False,
) -> Checkpoint:
    Saving.wait_for_latest()
    for name, table in inventory.tables.items():
        if not table.has_values:
            raise TypeError(f"table {name!r} has no values. Save it outside jit and eval_shape.")
    raw_arrays = (
        is_nested or kind == "delta" or not _dense.wants_orbax(path)
    )  # Its saves do not nest.
    # Once Python has begun to exit, the clients of object stores cannot connect.
    background = background and (is_nested or not is_remote(path))
    entries, tree = _dense.describe(inventory.arrays, raw_arrays)
    if tree and not raw_arrays:
        _dense.check_path(path)
    manifest = Manifest(
        kind, identity=uuid.uuid4().hex, generation=1, tables=tables, arrays=entries,
        arrays_checksum=0, has_optimizer=has_optimizer, batches=inventory.batches,
        extra=_manifest.checked_extra(extra), follows=follows, passed=passed,
        arrays_format="raw" if raw_arrays else "orbax",
    )  # fmt: skip
    for table in inventory.tables.values():
        table.note_save(manifest.identity)
    checkpoint = object.__new__(Checkpoint)
    checkpoint.path, checkpoint._manifest = path, manifest
    whole = inventory.tables if kind == "checkpoint" else {}
    checkpoint._saving = Saving(
        path, manifest, {n: table.count_rows() for n, table in whole.items()}
    )
    checkpoint._saving.run(tree, pieces, background)
    return checkpoint


def checked(path: PathLike, kind: Kind, model: Any, optimizer: Any) -> Restoring:
    path = as_folder(path)
    with _processes.all_or_none():
        manifest = read_manifest(path, kind)
        inventory = take_inventory(model, optimizer, manifest.arrays)
        restoring = Restoring(path, manifest, inventory, optimizer is not None)
        restoring.check()
    return restoring
