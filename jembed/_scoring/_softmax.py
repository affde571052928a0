"""The softmax loss over all the rows of a table, as the head of a language model has it."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jembed._core._arguments import result_dtype
from jembed._core._inputs import common_dtype, is_traced
from jembed._core._kernel_types import OutOfRange, sum_dtype
from jembed._ids._bags import Numbers
from jembed._kernels._implementations import Implementation
from jembed._scoring._arguments import as_bias, as_labels, as_queries, located
from jembed._scoring._blocked_loss import Head, losses_on_device
from jembed._scoring._local_rows import over_shards
from jembed._tables._layout import Location
from jembed._tables._placement import Placement
from jembed.sharding._sharded_table import ShardedTable


def softmax_cross_entropy(
    queries: ArrayLike,
    table: ArrayLike | ShardedTable,
    labels: Numbers,
    *,
    where: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    soft_cap: float | None = None,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    padding_id: int | None = None,
    out_of_range: OutOfRange = "warn",
    max_norm: float | None = None,
    name: str | None = None,
    implementation: Implementation | None = None,
    placement: Placement | None = None,
) -> Array:
    """Computes the cross-entropy of a softmax over all the rows of a table, for each query.

    The logits are `queries @ table.T + bias`. With `lse = logsumexp(logits)` and ε for
    `label_smoothing`, a query's loss is

        lse - (1 - ε) * logits[label] - ε * mean(logits) + z_loss * lse**2

    The logits are computed a block at a time, and again in the backward pass. Only a CPU keeps
    them, if they take at most 512 MiB and the rows are at least 256 wide. Products have the common
    dtype of the queries and the table, and are summed in float32. The table's gradient is dense.
    There is no forward-mode derivative.

    Args:
        queries: Float array of shape `[..., features]`. Divide it by any temperature first.
        table: Float array of shape `[rows, features]`, a `QuantizedTable` or a `ShardedTable`.
        labels: The id of each query's right row, of shape `[...]`.
        where: Booleans of the shape of `labels`. Where it is false, the loss and the gradient are
            0, whatever the query and the label are.
        bias: Float array of shape `[rows]`, in the order of the ids. It has a gradient. A
            `shard_map` that cuts the table's rows may get it whole, or cut along the same axes.
        soft_cap: A positive Python number. Each logit `s`, with its bias, becomes
            `soft_cap * tanh(s / soft_cap)`.
        z_loss: The weight of `lse**2`, which keeps the logits from drifting. A Python number.
        label_smoothing: The share of the target that is spread evenly over all the rows but the
            padding row. A Python number from 0 to 1.
        padding_id: A label that is masked in the same way. If it is a row, that row is left out of
            every softmax. PyTorch's `ignore_index` is `where=labels != ignore_index`.
        out_of_range: What to do about a label that is neither a row nor the padding id. With "warn"
            and "skip", a traced label is masked, with and without a `BadIdWarning`. With "error",
            the compiled call fails. A concrete one raises an `IndexError`, unless this is "skip".
        max_norm: A row with a larger Euclidean norm is scaled down to this before it is scored.
        name: What errors and warnings call the table.
        implementation: The kernels that read the rows: "native", "pallas" or "xla". Defaults to the
            fastest on the device.
        placement: A `Placement` that says how `table` is sharded. Pass it on a mesh of Auto axes
            and inside `shard_map`, where the array's type does not have its sharding.

    Returns:
        The losses, of the shape of `labels`. They are float32, or float64 for such inputs. A NaN
        among a query's logits makes its loss NaN.

    Raises:
        IndexError: If a concrete label is out of range, unless `out_of_range` is "skip".
        ValueError: If the queries have another width than the rows, `labels`, `where` or `bias` has
            the wrong shape, an option is out of its range, or `label_smoothing` meets a concrete
            bias of -inf with no `soft_cap`.
        TypeError: If the labels are not integers, the queries, the table or the bias do not hold
            floats, or an option is traced or is no number.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table = jnp.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
        >>> queries = jnp.array([[2.0, 0.0], [0.0, 2.0]])
        >>> losses = jembed.softmax_cross_entropy(queries, table, [0, -100], padding_id=-100)
        >>> [round(loss, 3) for loss in losses.tolist()]
        [0.759, 0.0]
        >>> options = {"soft_cap": 30.0, "z_loss": 1e-4, "label_smoothing": 0.1}
        >>> bias = jnp.array([1.0, 0.0, 0.0])
        >>> loss = jembed.softmax_cross_entropy(queries[0], table, 0, bias=bias, **options)
        >>> round(float(loss), 2)
        0.49
    """
    table, location = located(
        table, padding_id, out_of_range, max_norm, name, implementation, placement
    )
    return full_losses(
        table, location, queries, labels, where, bias, soft_cap, z_loss, label_smoothing
    )


def full_losses(
    table: Any,
    location: Location,
    queries: Any,
    labels: Any,
    where: Any,
    bias: Any = None,
    soft_cap: Any = None,
    z_loss: Any = 0.0,
    label_smoothing: Any = 0.0,
    dtype: DTypeLike | None = None,
) -> Array:
    """`softmax_cross_entropy`, for a checked table. `dtype` is a module's."""
    queries = as_queries(queries, table.shape[1], location.policy.table_name)
    head = Head(
        common_dtype(queries.dtype, table.dtype) if dtype is None else result_dtype(table, dtype),
        *_as_options(soft_cap, z_loss, label_smoothing),
        shares_array=location.window.num_rows < table.shape[0],
    )
    bias = as_bias(bias, table, location)
    if head.smoothing and head.soft_cap is None and _bans_a_row(bias):
        raise ValueError(
            "bias is -inf for some rows, to which label_smoothing gives a share of the target, so"
            " every loss would be infinite. Leave those rows out of the table, or do not smooth."
        )
    labels = as_labels(labels, where, queries, location)
    if labels.size == 0:
        return jnp.zeros(labels.shape, sum_dtype(head.dtype))
    return over_shards(losses_on_device, (head,), table, location, queries, labels, bias=bias)


def _as_options(soft_cap: Any, z_loss: Any, smoothing: Any) -> tuple[float | None, float, float]:
    cap = None if soft_cap is None else _as_number(soft_cap, "soft_cap")
    if cap is not None and not 0 < cap < math.inf:
        raise ValueError(f"soft_cap is {cap}, but must be positive and finite, or None for no cap.")
    if not 0 <= (z_loss := _as_number(z_loss, "z_loss")) < math.inf:
        raise ValueError(f"z_loss is {z_loss}, but must be 0 or more, and finite.")
    if not 0 <= (smoothing := _as_number(smoothing, "label_smoothing")) <= 1:
        raise ValueError(f"label_smoothing is {smoothing}, but must be from 0 to 1.")
    return cap, z_loss, smoothing


def _as_number(value: Any, what: str) -> float:
    if is_traced(value):
        raise TypeError(
            f"{what} is traced, but must be a Python number. Under jit, make it static."
        )
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{what} must be a Python number, not {value!r}.")
    return float(value)


def _bans_a_row(bias: Array | None) -> bool:
    if bias is None or is_traced(bias) or not bias.is_fully_addressable:
        return False
    return bool((np.asarray(bias, np.float32) == -np.inf).any())
