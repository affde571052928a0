"""Draws negatives for the sampled softmax, and says how likely each one was."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jembed._core._inputs import as_array, as_integers, is_traced, namespace
from jembed._core._kernel_types import MAX_ROWS
from jembed._ids._bags import Numbers
from jembed.sharding._mapping import replicate

_TICKETS = 1 << 31
"""A row has a whole number of them. A running sum in float32 would never reach the rare rows."""


@jax.tree_util.register_pytree_node_class
class NegativeSampler:
    """Chooses the negatives of `sampled_softmax_cross_entropy`, and gives their `log_q`.

    It draws all the rows equally often, unless `from_counts` made it. It is a pytree, so it can be
    an argument of a step.

    Args:
        num_embeddings: The number of rows to draw from. It is kept as an attribute.

    Raises:
        ValueError: If `num_embeddings` is not a positive int32.

    Examples:
        >>> import jembed, jax
        >>> negatives, log_q = jembed.NegativeSampler(1000).draw(jax.random.key(0), [7, 8], 5)
        >>> negatives.shape, log_q[0].shape, log_q[1].shape
        ((5,), (2,), (5,))
    """

    __slots__ = ("_bounds", "_log_q", "num_embeddings")

    def __init__(self, num_embeddings: int) -> None:
        if not hasattr(num_embeddings, "__index__") or not 1 <= num_embeddings <= MAX_ROWS:
            raise ValueError(
                f"num_embeddings is {num_embeddings!r}, but must be 1 to {MAX_ROWS:,}. For a"
                " virtual table, pass the batch's own labels as the negatives."
            )
        self.num_embeddings = operator.index(num_embeddings)
        self._bounds: Any = None
        """Row r has the tickets from `bounds[r - 1]` to `bounds[r]`."""
        self._log_q: Any = None

    @classmethod
    def from_counts(cls, counts: ArrayLike | Sequence[float], *, power: float = 1.0) -> Self:
        """Makes a sampler that draws each row in proportion to `counts ** power`.

        A row with a count of 0 is never drawn. As a label, it has the `log_q` of the rarest other
        row.

        Args:
            counts: How often each row occurs, as concrete numbers of shape `[num_embeddings]`.
            power: Values below 1, such as word2vec's 0.75, draw the rare rows more often.

        Returns:
            The `NegativeSampler`.

        Raises:
            ValueError: If the counts are not flat or not in the order of their index, one is
                negative or not finite, or all are 0.
            TypeError: If the counts are traced.

        Examples:
            >>> import jembed, jax
            >>> sampler = jembed.NegativeSampler.from_counts([0, 5, 0])
            >>> sampler.draw(jax.random.key(0), [1], 3)[0].tolist()
            [1, 1, 1]
        """
        if is_traced(counts):
            raise TypeError("from_counts runs on the host. Make the sampler before jit.")
        weights = np.asarray(as_array(counts, "counts"), np.float64)
        labels = np.asarray(counts.index if hasattr(counts, "iloc") else ())  # type: ignore[union-attr]
        if labels.dtype.kind in "iu" and not np.array_equal(labels, np.arange(labels.size)):
            raise ValueError(
                "counts has an index that is not 0, 1, 2 and so on, as from value_counts. Pass"
                " counts.reindex(range(num_embeddings), fill_value=0), or np.bincount of the ids."
            )
        if weights.ndim != 1:
            raise ValueError(f"counts has the shape {weights.shape}, but needs one for each row.")
        for row in np.flatnonzero(~np.isfinite(weights) | (weights < 0))[:1]:
            raise ValueError(f"counts[{row}] is {weights[row]}, but must be finite, and 0 or more.")
        if not (is_drawn := weights > 0).any():
            raise ValueError("no count is above 0, so there is no row to draw.")
        if not math.isfinite(power):
            raise ValueError(f"power is {power}, but must be a finite number.")
        logs = power * np.log(weights[is_drawn])
        shares = np.cumsum(np.exp(logs - logs.max()))
        # Each row has one ticket, and its share of the others.
        ends = np.floor(shares / shares[-1] * (_TICKETS - shares.size)).astype(np.int64)
        tickets = np.zeros(weights.size, np.int64)
        tickets[is_drawn] = np.diff(ends, prepend=0) + 1
        log_q = np.log(np.maximum(tickets, tickets[is_drawn].min()) / _TICKETS)
        sampler = cls(weights.size)
        sampler._bounds = jnp.asarray(np.cumsum(tickets).astype(np.uint32))
        sampler._log_q = jnp.asarray(log_q.astype(np.float32))
        return sampler

    def draw(
        self,
        key: Array | np.random.Generator,
        labels: Numbers,
        samples: int,
        *,
        per_query: bool = False,
    ) -> tuple[Any, tuple[Any, Any]]:
        """Draws negatives independently, so that a row may come up more than once.

        Args:
            key: A JAX random key, or a NumPy `Generator` to draw on the host. An offloaded table
                needs that, since its negatives must pass through `prefetch`.
            labels: The batch's labels, of any shape.
            samples: How many negatives to draw.
            per_query: Whether each label gets its own negatives. By default all share them, which
                costs far less.

        Returns:
            `(negatives, log_q)`, as the loss takes them. The negatives are int32, of shape
            `[samples]`, or `[*labels.shape, samples]` with `per_query`.

        Raises:
            ValueError: If `samples` is less than 1.
            TypeError: If a NumPy `Generator` is used under `jit`, where it would draw only once.

        Examples:
            >>> import jembed, numpy as np
            >>> rng = np.random.default_rng(0)
            >>> jembed.NegativeSampler(1000).draw(rng, [7, 8], 5, per_query=True)[0].shape
            (2, 5)
        """
        labels = as_integers(labels, "labels")
        if operator.index(samples) < 1:
            raise ValueError(f"samples is {samples}, but must be 1 or more.")
        shape = (*labels.shape, samples) if per_query else (samples,)
        negatives: Any
        if not isinstance(key, np.random.Generator):
            if self._bounds is None:
                negatives = jax.random.randint(key, shape, 0, self.num_embeddings, np.int32)
            else:
                tickets = jax.random.bits(key, shape, np.uint32) >> 1
                negatives = jnp.searchsorted(self._bounds, tickets, side="right")
        elif is_traced(labels) or is_traced(self._bounds):
            raise TypeError(
                "under jit, a NumPy Generator would draw the same negatives for every step. Pass a"
                " JAX random key."
            )
        elif self._bounds is None:
            negatives = key.integers(self.num_embeddings, size=shape)
        else:
            drawn = key.integers(_TICKETS, size=shape, dtype=np.uint32)
            negatives = np.searchsorted(np.asarray(self._bounds), drawn, side="right")
        negatives = negatives.astype(np.int32)
        return negatives, (self._log_q_of(labels), self._log_q_of(negatives))

    def in_batch(self, labels: Numbers) -> tuple[Any, tuple[Any, Any]]:
        """Makes the batch's labels the negatives of all its queries.

        Labels turn up as often as they occur in the data, so make the sampler with `from_counts`
        of the training labels. Mask labels with a padding id, which is left out as a negative too.

        Args:
            labels: The batch's labels, of any shape.

        Returns:
            `(negatives, log_q)`, as the loss takes them. The negatives are the flat labels.

        Examples:
            >>> import jembed, numpy as np
            >>> negatives, log_q = jembed.NegativeSampler.from_counts([1, 3]).in_batch([1, 0, 1])
            >>> negatives.tolist(), np.exp(log_q[1]).round(2).tolist()
            ([1, 0, 1], [0.75, 0.25, 0.75])
        """
        labels = as_integers(labels, "labels")
        log_q = self._log_q_of(labels)
        return replicate(labels).reshape(-1), (log_q, log_q.reshape(-1))

    def _log_q_of(self, ids: Any) -> Any:
        """Any number, for an id that is not a row: the loss leaves those out."""
        xp = namespace(ids, self._log_q)
        if self._log_q is None:
            return xp.full(ids.shape, -math.log(self.num_embeddings), np.float32)
        return xp.take(xp.asarray(self._log_q), xp.asarray(replicate(ids)), mode="clip")

    def __repr__(self) -> str:
        kind = "uniform" if self._bounds is None else "by counts"
        return f"NegativeSampler({self.num_embeddings:,} rows, {kind})"

    def tree_flatten(self) -> tuple[tuple, int]:
        return (self._bounds, self._log_q), self.num_embeddings

    @classmethod
    def tree_unflatten(cls, num_embeddings: int, leaves: Sequence[Any]) -> Self:
        sampler = cls(num_embeddings)
        sampler._bounds, sampler._log_q = leaves
        return sampler
