"""The `args` with which Orbax's `CheckpointManager` saves and restores a whole model."""

import dataclasses
from typing import Any

from jembed.storage import _checkpoints, _dense

ocp = _dense.orbax()

__all__ = ["Restore", "Save"]


class _Commit:
    """What Orbax waits for before it counts the step as saved."""

    def __init__(self, checkpoint: _checkpoints.Checkpoint) -> None:
        self._checkpoint = checkpoint

    def result(self, timeout: float | None = None) -> None:
        self._checkpoint.wait()


async def _nothing() -> None:
    pass


class Handler(ocp.AsyncCheckpointHandler):  # type: ignore[name-defined]
    """Orbax stores this class's name in each step, so it must not move."""

    async def async_save(self, directory: Any, args: "Save") -> list[_Commit]:
        # Orbax makes the folder in the background, but the rows must be read before the next step.
        ocp.future.CommitFutureAwaitingContractedSignals(_nothing()).result()
        return [_Commit(self._start(directory, args))]

    def save(self, directory: Any, args: "Save") -> None:
        self._start(directory, args).wait()

    def _start(self, directory: Any, args: "Save") -> _checkpoints.Checkpoint:
        return _checkpoints.start_saving(
            directory, args.model, args.optimizer, args.extra, background=True, is_nested=True
        )

    def restore(self, directory: Any, args: "Restore") -> Any:
        return _checkpoints.restore(directory, args.model, args.optimizer)

    def metadata(self, directory: Any) -> _checkpoints.Checkpoint:
        return _checkpoints.Checkpoint(directory)


@ocp.args.register_with_handler(Handler, for_save=True)
@dataclasses.dataclass(repr=False, eq=False)
class Save(ocp.args.CheckpointArgs):  # type: ignore[name-defined]
    """Makes `CheckpointManager.save` write a model and its optimizer, as `jembed.save` does.

    The model may be trained again as soon as that call returns. The item's folder is an ordinary
    checkpoint, which `jembed.restore`, `warm_start` and `save_delta` take too.

    Args:
        model: An NNX module, with tables of any kind.
        optimizer: The model's `Optimizer`. Leave it out to save the model alone.
        extra: Anything that JSON takes, such as the position in the data.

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


@ocp.args.register_with_handler(Handler, for_restore=True)
@dataclasses.dataclass(repr=False, eq=False)
class Restore(ocp.args.CheckpointArgs):  # type: ignore[name-defined]
    """Makes `CheckpointManager.restore` set a model in place, as `jembed.restore` does.

    That call returns the `extra` that was saved.

    Args:
        model: An NNX module, which may come from `nnx.eval_shape` or `for_serving`.
        optimizer: The model's `Optimizer`. Leave it out to restore the model alone.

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
