"""The warnings that jembed gives."""

import inspect
import traceback
import warnings

LARGE_TABLE_BYTES = 4 << 20
"""Copying a smaller table costs too little to be worth a warning."""


_LIBRARIES = ("jembed", "jax", "flax", "optax", "contextlib", "functools")


class BadIdWarning(RuntimeWarning):
    """A compiled lookup met an id or an offset that is out of range, and left it out.

    It is a `RuntimeWarning`, and Python's default filter shows three for each table. Fix the ids,
    or name the one that stands for no id with `padding_id`. `out_of_range="skip"` allows bad ids
    silently, and `out_of_range="error"` fails the call. From a GPU, it arrives shortly after the
    call and on another thread; see `flush_warnings`.

    Examples:
        >>> import warnings
        >>> import jembed, jax, jax.numpy as jnp
        >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     jax.jit(jembed.embedding)(table, jnp.array([2, 7])).tolist()
        ...     jembed.flush_warnings()
        [[5.0, 6.0], [0.0, 0.0]]
        >>> caught[0].category is jembed.BadIdWarning
        True
    """


class PerformanceWarning(RuntimeWarning):
    """The result is right, but it costs much more than it needs to.

    It is a `RuntimeWarning`. The usual causes are a step that copies a table of 4 MiB or more
    because the table is not donated, a dense gradient for such a table, and XLA standing in for
    kernels that cannot run. The message says which it is, and what to do.

    Examples:
        >>> import warnings
        >>> import jembed, jax.numpy as jnp
        >>> table, rule = jnp.zeros((2**14, 64)), jembed.optim.sgd(0.5)
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, [0]).sum())(table)
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     table, state = rule.apply(table, rule.init(table), grad)  # It is not donated.
        >>> caught[0].category is jembed.PerformanceWarning
        True
    """


class RecoveryWarning(RuntimeWarning):
    """An offloaded table's store was not closed, so changes after its last flush may be gone.

    It is a `RuntimeWarning`, given when the store is reopened. The message and the table's
    `last_flush` say which flush the store is at, and after how many training batches.

    Examples:
        >>> import tempfile, warnings
        >>> import jembed
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> memory = jembed.Offload("ssd", cache_rows=8, path=folder.name)
        >>> placement = jembed.Placement(memory=memory)
        >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
        >>> embed.write([7], [[1.0, 2.0]])
        >>> embed.close(flush=False)
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
        >>> caught[0].category is jembed.RecoveryWarning, embed.contains([7]).tolist()
        (True, [False])
        >>> embed.close()
        >>> folder.cleanup()
    """


def warn_slow(message: str) -> None:
    """Gives a PerformanceWarning at the user's line, so that it is shown once for that line."""
    # Python 3.12's `skip_file_prefixes` does this.
    frames = traceback.walk_stack(inspect.currentframe())
    packages = [str(frame.f_globals.get("__name__")).split(".")[0] for frame, _ in frames]
    level = next((n for n, name in enumerate(packages, 1) if name not in _LIBRARIES), len(packages))
    warnings.warn(message, PerformanceWarning, stacklevel=level)
