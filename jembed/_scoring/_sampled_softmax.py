"""The softmax loss over a label and a sample of other rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jembed._core._inputs import is_traced, namespace
from jembed._core._kernel_types import NO_ROW, IdPolicy, OutOfRange
from jembed._ids._bags import Numbers
from jembed._kernels._implementations import Implementation
from jembed._ops._lookups import look_up
from jembed._ops._pooling import Lookup
from jembed._scoring._arguments import as_id_array, as_labels, as_queries, located, screened
from jembed._scoring._local_rows import score_dtype
from jembed._tables._layout import Location
from jembed._tables._placement import Placement
from jembed.sharding._mapping import open_mesh_of, retyped, spec_of, typed_axes
from jembed.sharding._sharded_table import ShardedTable

_LEAST_NORM = 1e-6


def sampled_softmax_cross_entropy(
    queries: ArrayLike,
    table: ArrayLike | ShardedTable,
    labels: Numbers,
    negatives: Numbers,
    *,
    log_q: tuple[ArrayLike, ArrayLike] | None = None,
    where: ArrayLike | None = None,
    normalize: bool = False,
    temperature: ArrayLike = 1.0,
    padding_id: int | None = None,
    out_of_range: OutOfRange = "warn",
    max_norm: float | None = None,
    name: str | None = None,
    implementation: Implementation | None = None,
    placement: Placement | None = None,
) -> Array:
    """Computes the cross-entropy of a softmax over each query's label and some negatives.

    It reads the table only through lookups, so under `jembed.grad` the table's gradient is sparse.
    A negative that equals a query's label is left out for that query. One that was drawn twice
    counts twice.

    Args:
        queries: Float array of shape `[..., features]`.
        table: Float array of shape `[rows, features]`, a `QuantizedTable` or a `ShardedTable`.
        labels: The id of each query's right row, of shape `[...]`.
        negatives: Ids of shape `[samples]` for all the queries, or `[..., samples]` for each.
        log_q: The log-probabilities of drawing the labels and the negatives, as a pair of arrays of
            their shapes, or of scalars. They are subtracted from the logits, so that the model
            learns the scores of the full softmax. A `NegativeSampler` returns them. A negative with
            -inf is left out, and a label with -inf has a loss of 0.
        where: Booleans of the shape of `labels`. Where it is false, the loss and the gradient are
            0, whatever the query and the label are.
        normalize: Whether a logit is the cosine of the query and the row, and not their dot
            product. A norm below 1e-6 counts as 1e-6. The table's gradient is still sparse.
        temperature: A positive number that divides the logits, before `log_q` is subtracted. It may
            be traced, and so learned. Cosines need a small one, such as 0.05.
        padding_id: A label that is masked in the same way, and a negative that is left out.
        out_of_range: What to do about an id that is neither a row nor the padding id. With "warn"
            and "skip", a traced id counts as padding, with and without a `BadIdWarning`. With
            "error", the compiled call fails. A concrete one raises an `IndexError`, unless this is
            "skip".
        max_norm: A row with a larger Euclidean norm is scaled down to this before it is scored.
        name: What errors and warnings call the table.
        implementation: "native", "pallas" or "xla". Defaults to the fastest on the device.
        placement: A `Placement` that says how `table` is sharded. Pass it on a mesh of Auto axes
            and inside `shard_map`, where the array's type does not have its sharding.

    Returns:
        The losses, of the shape of `labels`. They are float32, or float64 for such inputs. A query
        that has no negative left has a loss of 0.

    Raises:
        IndexError: If a concrete id is out of range, unless `out_of_range` is "skip".
        ValueError: If the queries have another width than the rows, another argument has the wrong
            shape, or `temperature` is not positive.
        TypeError: If the ids are not integers, `log_q` is not a pair, or the queries or the table
            do not hold floats.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table = jnp.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
        >>> queries = jnp.array([[2.0, 0.0], [0.0, 2.0]])
        >>> losses = jembed.sampled_softmax_cross_entropy(queries, table, [0, 1], [1, 2])
        >>> [round(loss, 3) for loss in losses.tolist()]
        [0.759, 0.693]
    """
    table, location = located(
        table, padding_id, out_of_range, max_norm, name, implementation, placement
    )
    options = log_q, where, normalize, temperature
    return sampled_losses(table, location, queries, labels, negatives, *options)


def sampled_losses(
    table: Any,
    location: Location,
    queries: Any,
    labels: Any,
    negatives: Any,
    log_q: Any,
    where: Any,
    normalize: bool,
    temperature: Any,
) -> Array:
    """`sampled_softmax_cross_entropy`, for a checked table."""
    queries = as_queries(queries, table.shape[1], location.policy.table_name)
    labels, dtype = as_labels(labels, where, queries, location), score_dtype(queries, table)
    negatives = as_id_array(negatives, "negatives")
    is_shared = negatives.ndim == 1
    if not is_shared and (negatives.ndim == 0 or negatives.shape[:-1] != labels.shape):
        raise ValueError(
            f"negatives has the shape {negatives.shape}, but must be [samples] for all the queries,"
            f" or [{''.join(f'{size}, ' for size in labels.shape)}samples] for each."
        )
    # A masked query must touch no row, or weight decay would reach its negatives.
    negatives = screened(
        negatives, "negatives", location, None if is_shared else (labels != NO_ROW)[..., None]
    )
    corrections = _as_corrections(log_q, labels.shape, negatives.shape, dtype)
    temperature = _as_temperature(temperature, dtype)

    def rows_of(ids: Any) -> Array:
        rows = namespace(ids).where(ids == NO_ROW, ids, ids + np.int32(location.window.first_row))
        policy = IdPolicy(table.shape[0], NO_ROW, table_name=location.policy.table_name)
        implementation, max_norm = location.implementation, location.max_norm
        return look_up(table, rows, Lookup(policy, dtype, implementation, max_norm=max_norm))

    right = labels, rows_of(labels), corrections[0]
    wrong = negatives, rows_of(negatives), corrections[1]
    if (mesh := open_mesh_of(queries, right, wrong)) is not None:
        batch = spec_of(*typed_axes(queries)[:-1])

        def moved(tree: Any, spec: Any) -> Any:
            return jax.tree.map(lambda array: retyped(array, mesh, spec), tree)

        queries, right = moved((queries, right), batch)
        wrong = moved(wrong, spec_of() if is_shared else batch)
    return _losses(queries.astype(dtype), right, wrong, temperature, bool(normalize))


def _as_temperature(temperature: Any, dtype: np.dtype) -> Array:
    is_known = not is_traced(temperature)
    if np.ndim(temperature) != 0 or (is_known and not 0 < float(temperature) < np.inf):
        raise ValueError(f"temperature is {temperature!r}, but must be one positive number.")
    return jnp.asarray(temperature).astype(dtype)


def _as_corrections(log_q: Any, labels: tuple, negatives: tuple, dtype: np.dtype) -> list[Any]:
    """`labels` and `negatives` are shapes."""
    if log_q is None:
        return [None, None]
    if not isinstance(log_q, tuple | list) or len(log_q) != 2:
        raise TypeError(
            "log_q must be a pair: the log-probabilities of drawing the labels, and the negatives."
        )
    corrections = []
    for given, shape, what in zip(log_q, (labels, negatives), ("labels", "negatives"), strict=True):
        if (given := jnp.asarray(given)).shape not in (shape, ()):
            raise ValueError(
                f"log_q has the shape {given.shape} for the {what}, which have {shape}. Give one"
                " log-probability for each."
            )
        corrections.append(jnp.broadcast_to(lax.stop_gradient(given).astype(dtype), shape))
    return corrections


def _inverse_norms(rows: Array) -> Array:
    """The limit comes before the root, whose slope at a row of zeros is infinite."""
    return lax.rsqrt(jnp.maximum((rows * rows).sum(axis=-1), _LEAST_NORM**2))


@functools.partial(jax.jit, static_argnums=4)
def _losses(
    queries: Array, right: tuple, wrong: tuple, temperature: Array, normalize: bool
) -> Array:
    """`right` and `wrong` are ids, their rows and their corrections."""
    (labels, right_rows, right_log_q), (negatives, wrong_rows, wrong_log_q) = right, wrong
    counts = labels != NO_ROW
    queries = jnp.where(counts[..., None], queries, 0)
    if normalize:
        queries *= _inverse_norms(queries)[..., None]
    queries /= temperature
    right_logits = (queries * right_rows).sum(axis=-1)
    if negatives.ndim == 1:
        wrong_logits = jnp.inner(queries, wrong_rows)
    else:
        wrong_logits = (queries[..., None, :] * wrong_rows).sum(axis=-1)
    if normalize:  # Scaling the logits makes no second array of all the negatives' rows.
        right_logits *= _inverse_norms(right_rows)
        wrong_logits *= lax.broadcast_to_rank(_inverse_norms(wrong_rows), queries.ndim)
    negatives = lax.broadcast_to_rank(negatives, queries.ndim)
    competes = (negatives != NO_ROW) & (negatives != labels[..., None]) & counts[..., None]
    if right_log_q is not None:
        wrong_log_q = lax.broadcast_to_rank(wrong_log_q, queries.ndim)
        # The logit of a label that is never drawn is infinite, and so nothing competes with it.
        is_drawn = right_log_q != -jnp.inf
        competes &= (wrong_log_q != -jnp.inf) & is_drawn[..., None]
        right_logits -= jnp.where(counts & is_drawn, right_log_q, 0)
        wrong_logits -= wrong_log_q
    wrong_logits = jnp.where(competes, wrong_logits, -jnp.inf)
    peak = lax.stop_gradient(jnp.maximum(right_logits, wrong_logits.max(axis=-1, initial=-jnp.inf)))
    total = jnp.exp(right_logits - peak) + jnp.exp(wrong_logits - peak[..., None]).sum(axis=-1)
    return (peak - right_logits) + jnp.log(total)
