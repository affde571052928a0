"""The items with which Orbax's managers save and restore a whole model.

`CheckpointManager` finds `Handler` for them. To v1's `training.Checkpointer` they are stateful
checkpointables: it copies its registry when it is made, which may be before this is imported.
"""

import asyncio
import dataclasses
import weakref
from collections.abc import Awaitable
from typing import Any, NoReturn

from jembed._blocks._processes import import_orbax
from jembed._system._compat import is_read_only
from jembed.offload import offloaded_tables, open_tables
from jembed.storage.checkpoints import _checkpoints
from jembed.storage.checkpoints._manifest import CheckpointError

ocp = import_orbax()

__all__ = ["Restore", "Save", "resume"]

_turns: weakref.WeakValueDictionary[Any, asyncio.Lock] = weakref.WeakValueDictionary()
"""Every process must save a step's items in one order, whichever folder it sees first."""


class _Commit:
    """What Orbax waits for before it counts the step as saved."""

    def __init__(self, checkpoint: _checkpoints.Checkpoint) -> None:
        self._checkpoint = checkpoint

    def result(self, timeout: float | None = None) -> None:
        self._checkpoint.wait()


async def _nothing() -> None:
    pass


def _start(directory: Any, item: "Save") -> _checkpoints.Checkpoint:
    return _checkpoints.start_saving(
        directory, item.model, item.optimizer, item.extra, background=True, is_nested=True
    )


class Handler(ocp.AsyncCheckpointHandler):  # type: ignore[name-defined]
    """Orbax stores this class's name in each step, so it must not move."""

    async def async_save(self, directory: Any, args: "Save") -> list[_Commit]:
        # Orbax makes the folder in the background, but the rows must be read before the next step.
        ocp.future.CommitFutureAwaitingContractedSignals(_nothing()).result()
        return [_Commit(_start(directory, args))]

    def save(self, directory: Any, args: "Save") -> None:
        _start(directory, args).wait()

    def restore(self, directory: Any, args: "Restore") -> Any:
        args.extra = _checkpoints.restore(directory, args.model, args.optimizer)
        return args.extra

    def metadata(self, directory: Any) -> _checkpoints.Checkpoint:
        return _checkpoints.Checkpoint(directory)


@ocp.args.register_with_handler(Handler, for_save=True)
@dataclasses.dataclass(repr=False, eq=False)
class Save(ocp.args.CheckpointArgs):  # type: ignore[name-defined]
    """Makes Orbax write a model and its optimizer, as `jembed.save` does.

    It is the `args` of `CheckpointManager.save`, or an item for `save_checkpointables` or
    `save_checkpointables_async` of v1's `training.Checkpointer`. The model may be trained again as
    soon as that call returns. The item's folder is an ordinary checkpoint, which `jembed.restore`,
    `warm_start` and `save_delta` take too.

    Args:
        model: An NNX module, with tables of any kind.
        optimizer: The model's `Optimizer`. Leave it out to save the model alone.
        extra: Anything that JSON takes, such as the position in the data.

    Raises:
        CheckpointError: If the model has gone on training a store from an earlier run, and no
            checkpoint was restored or saved first. Start the run with `resume`.

    Examples:
        >>> import tempfile
        >>> import jembed, orbax.checkpoint as ocp
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> model = jembed.Embed(3, 2, rngs=nnx.Rngs(0))
        >>> with ocp.CheckpointManager(folder.name) as manager:
        ...     manager.save(7, args=jembed.orbax.Save(model))
        True
        >>> folder.cleanup()
    """

    model: Any
    optimizer: Any = None
    extra: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        # A loop makes one of these at every step, and finding a model's tables takes a while.
        opened = open_tables()
        suspects = [t for t in opened if t.has_unsaved_past and t.state_owner.exists]
        for table in offloaded_tables(self.model).values() if suspects else ():
            if table in suspects:
                raise CheckpointError(
                    f"the store of {table.label} has rows that an earlier run trained, and this run"
                    " has trained on without restoring the dense weights that go with them. Call"
                    " jembed.orbax.resume(manager, model, optimizer) before the first step. If the"
                    " earlier run saved nothing, that takes the store as it is, so to start afresh"
                    " also give the table a new path or prefix."
                )

    async def save(self, directory: Any) -> Awaitable[None]:
        """Reads the rows now, and returns the rest of the work."""
        async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            checkpoint = _start(await directory.await_creation(), self)
        return asyncio.to_thread(checkpoint.wait)

    async def load(self, directory: Any) -> NoReturn:
        raise TypeError("a jembed.orbax.Save cannot be loaded into. Use jembed.orbax.Restore.")


@ocp.args.register_with_handler(Handler, for_restore=True)
@dataclasses.dataclass(repr=False, eq=False)
class Restore(ocp.args.CheckpointArgs):  # type: ignore[name-defined]
    """Makes Orbax set a model in place, as `jembed.restore` does.

    As the `args` of `CheckpointManager.restore`, it makes that call return the `extra` that was
    saved. As an item for `load_checkpointables` of v1's `training.Checkpointer`, it is itself the
    item's result.

    Args:
        model: An NNX module, which may come from `nnx.eval_shape` or `for_serving`.
        optimizer: The model's `Optimizer`. Leave it out to restore the model alone.

    Attributes:
        extra: The `extra` that was saved, once the model is restored.

    Examples:
        >>> import tempfile
        >>> import jembed, orbax.checkpoint as ocp
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> model = jembed.Embed(3, 2, rngs=nnx.Rngs(0))
        >>> with ocp.CheckpointManager(folder.name) as manager:
        ...     saved = manager.save(7, args=jembed.orbax.Save(model, extra={"epoch": 3}))
        >>> with ocp.CheckpointManager(folder.name) as manager:
        ...     manager.restore(7, args=jembed.orbax.Restore(model))
        {'epoch': 3}
        >>> folder.cleanup()
    """

    model: Any
    optimizer: Any = None
    extra: Any = dataclasses.field(default=None, init=False)

    async def load(self, directory: Any) -> Awaitable[None]:
        # Orbax would report an error in the part that is returned as a missing handler.
        Handler().restore(directory, self)
        return _nothing()

    async def save(self, directory: Any) -> NoReturn:
        raise TypeError("a jembed.orbax.Restore cannot be saved. Use jembed.orbax.Save.")


def resume(manager: Any, model: Any, optimizer: Any = None, *, item: str | None = None) -> int:
    """Restores a manager's latest step. If it has none, this saves the model as step 0.

    So a run that stops before its first save goes back to its start, and its stores are rolled back
    with its dense weights. The rows that a store has at the first call are kept, as part of step 0.

    Args:
        manager: An `orbax.checkpoint.CheckpointManager`, or a `training.Checkpointer` of v1.
        model: An NNX module, which is changed in place.
        optimizer: The model's `Optimizer`. Leave it out if the steps are saved without one.
        item: The model's name, if the steps are saved with `ocp.args.Composite` or by a
            `training.Checkpointer`. Step 0 then has only that item.

    Returns:
        The number of the step that the model is at.

    Raises:
        CheckpointError: If the latest step is damaged or does not fit. The model is then as it was.
        TypeError: If there is no step, and the model comes from `nnx.eval_shape`; or if a
            `training.Checkpointer` comes without `item`.
        ValueError: If there is no step, and the manager is read-only.

    Examples:
        >>> import tempfile
        >>> import jembed, orbax.checkpoint as ocp
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> model = jembed.Embed(3, 2, rngs=nnx.Rngs(0))
        >>> with ocp.CheckpointManager(folder.name) as manager:
        ...     jembed.orbax.resume(manager, model)
        ...     saved = manager.save(7, args=jembed.orbax.Save(model))
        0
        >>> with ocp.CheckpointManager(folder.name) as manager:
        ...     jembed.orbax.resume(manager, model)
        7
        >>> folder.cleanup()
    """
    if isinstance(manager, ocp.v1.training.Checkpointer):
        return _resume_checkpointer(manager, model, optimizer, item)

    def named(args: Any) -> Any:
        return args if item is None else ocp.args.Composite(**{item: args})

    manager.wait_until_finished()
    if (step := manager.latest_step()) is not None:
        manager.restore(step, args=named(Restore(model, optimizer)))
        return step
    if is_read_only(manager):  # `force` overrides that.
        raise ValueError(
            f"{manager.directory} has no step, and its manager may not save one. Give resume a"
            " manager that is not read-only."
        )
    manager.save(0, args=named(Save(model, optimizer)), force=True)
    manager.wait_until_finished()  # No row may be trained before there is a step to go back to.
    return 0


def _resume_checkpointer(checkpointer: Any, model: Any, optimizer: Any, item: str | None) -> int:
    if item is None:
        raise TypeError(
            "a training.Checkpointer saves every item under a name. Give resume the model's, as"
            ' item="model" if the steps are saved with {"model": jembed.orbax.Save(...)}.'
        )
    checkpointer.wait()
    if (latest := checkpointer.latest) is not None:
        checkpointer.load_checkpointables(latest.step, {item: Restore(model, optimizer)})
        return latest.step
    checkpointer.save_checkpointables(0, {item: Save(model, optimizer)}, force=True)
    return 0
