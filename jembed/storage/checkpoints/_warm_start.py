"""`warm_start`."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jembed._blocks import _processes
from jembed._blocks._table_rows import Block
from jembed._system._paths import PathLike, as_folder
from jembed.storage._inventory import Inventory, take_inventory
from jembed.storage.checkpoints._checkpoints import read_manifest
from jembed.storage.checkpoints._manifest import BlockFile, CheckpointError
from jembed.storage.checkpoints._matching import Matching, Misfit
from jembed.storage.checkpoints._renaming import Renaming
from jembed.storage.checkpoints._restoring import Restoring


@dataclasses.dataclass(frozen=True)
class WarmStartReport:
    """Says how a model differed from the checkpoint that `warm_start` loaded into it.

    Printing it gives a line for each difference. Paths are those of tables and of single arrays.

    Attributes:
        differences: A sentence for each path that was not loaded just as it was saved. Those about
            the whole optimizer are under "(optimizer)".
        added: The model's paths for which nothing was loaded.
        dropped: The checkpoint's paths that were left out.
        extra: The `extra` that was saved.

    Examples:
        >>> import tempfile
        >>> import jembed
        >>> from flax import nnx
        >>> folder, rngs = tempfile.TemporaryDirectory(), nnx.Rngs(0)
        >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=rngs))
        >>> checkpoint = jembed.save(folder.name, model)
        >>> model.shop = jembed.Embed(9, 2, rngs=rngs)
        >>> report = jembed.warm_start(folder.name, model)
        >>> report.added, report.dropped
        (('shop',), ())
        >>> folder.cleanup()
    """

    differences: Mapping[str, str]
    added: tuple[str, ...]
    dropped: tuple[str, ...]
    extra: Any

    def __str__(self) -> str:
        lines = [f"{path}: {text}" for path, text in self.differences.items()]
        return "\n".join(lines) or "The model has all of the checkpoint, and nothing else."


def warm_start(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    rename: Mapping[str, str | None] | None = None,
    remap: Mapping[str, Any] | None = None,
) -> WarmStartReport:
    """Loads what fits of a checkpoint into a new model, which may differ from the saved one.

    Tables and dense arrays are matched by their paths, and rows by their ids. A table may have more
    or fewer rows, another precision, another placement and another rule. What the checkpoint lacks
    keeps its initial values, with fresh optimizer state.

    Args:
        path: The checkpoint's folder.
        model: An NNX module that has just been made.
        optimizer: The model's `Optimizer`, which has taken no step. Leave it out to load the model
            alone.
        rename: Maps paths in the checkpoint, such as "sparse.film", to paths in the model. An entry
            moves all that lies under its path too. Map a path to `None` to leave it out.
        remap: For a table whose vocabulary has changed, by its path in the model: an array with the
            saved id or key of each of its rows, or -1 for a new row. The state moves with the rows.

    Returns:
        A `WarmStartReport`, which names every difference.

    Raises:
        FileNotFoundError: If no save to `path` has finished.
        CheckpointError: If the checkpoint is damaged, a table has another width, a dense array has
            another shape, a virtual table is no longer virtual, `rename` names a path that is not
            there, `remap` does not fit its table, or nothing matches. The model is then as it was.
        ValueError: If the optimizer has already taken a step.
        TypeError: If something that is not loaded has no values, as from `nnx.eval_shape`.
        ImportError: If Orbax wrote a part of it, and `jembed[checkpoint]` is not installed.

    Examples:
        >>> import tempfile
        >>> import jembed
        >>> from flax import nnx
        >>> folder, rngs = tempfile.TemporaryDirectory(), nnx.Rngs(0)
        >>> checkpoint = jembed.save(folder.name, nnx.Dict(film=jembed.Embed(3, 2, rngs=rngs)))
        >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=rngs))
        >>> print(jembed.warm_start(folder.name, model, rename={"film": "item"}))
        item: it was saved as 'film'
        >>> folder.cleanup()
    """
    path, renaming = as_folder(path), Renaming(rename)
    with _processes.all_or_none():
        saved = read_manifest(path)
        if saved.kind != "checkpoint":
            raise CheckpointError(f"{path} is a {saved.kind}, but a warm start needs a checkpoint.")
        trained = (
            None
            if optimizer is None
            else _of_new_optimizer(take_inventory(model, optimizer, saved.arrays))
        )
        alone = take_inventory(model, None, saved.arrays)
        try:
            matching = Matching(saved, alone, trained, renaming, remap or {})
        except Misfit as error:
            raise CheckpointError(f"{path} does not fit this model: {error}.") from None
        for name in matching.unfilled:
            raise TypeError(
                f"{name!r} has no values, and the checkpoint does not have all of them. Make the"
                " model and the optimizer outside nnx.eval_shape."
            )
        restoring = _WhatFits(path, matching)
        restoring.check()
    restoring.replace_all("Loading")
    differences = {
        name: "; ".join(own) for name, own in sorted(matching.differences.items()) if own
    }
    return WarmStartReport(differences, tuple(matching.added), tuple(matching.dropped), saved.extra)


def _of_new_optimizer(inventory: Inventory) -> Inventory:
    step = inventory.arrays.get("optimizer.step")
    if step is not None and hasattr(count := step.get(), "item") and count.item():
        raise ValueError(
            f"the optimizer is at step {count.item():,}, so its state for new rows would not be"
            " fresh. Make a new one, or leave it out."
        )
    return inventory


class _WhatFits(Restoring):
    """Gives each table the saved rows that it has room for."""

    def __init__(self, path: Path, matching: Matching) -> None:
        super().__init__(path, matching.manifest, matching.inventory, with_optimizer=True)
        self._remappings = matching.remappings

    def _check_fits(self) -> None:
        """`Matching` has cut the manifest down to what does."""

    def _note_origins(self) -> None:
        """The model is at no save, so no delta follows it."""

    def blocks(self, name: str, *_: Any, **__: Any) -> Iterator[Block]:
        if (remapping := self._remappings.get(name)) is not None:
            for block in super().blocks(name, self.manifest.tables[name].blocks):
                yield from remapping.moved(block)
            return
        table = self.inventory.tables[name]
        limit = table.spec.num_rows

        def is_needed(file: BlockFile) -> bool:
            if limit is None or file.first_row is None:
                return True
            ids = np.arange(file.first_row, min(file.first_row + file.num_rows, limit))
            return bool(ids.size) and table.wants(ids)

        for block in super().blocks(name, filter(is_needed, self.manifest.tables[name].blocks)):
            if limit is not None and (block.ids >= limit).any():
                block = block.select(np.flatnonzero(block.ids < limit))
            if block.ids.size:
                yield block
