"""Scores queries against a table, wherever it is stored."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jembed._core._kernel_types import NO_ROW, IdPolicy, Window
from jembed._ids._bags import Bags, Numbers
from jembed._ids._keys import Keys
from jembed._ids._slots import Slots, carried_rows, is_for_evaluation, stop_gradient_if
from jembed._ids._split_keys import SplitKeys
from jembed._nn._row_access import RowAccess
from jembed._scoring._sampled_softmax import sampled_losses
from jembed._scoring._softmax import full_losses


class ScoredRows(RowAccess):
    """`top_k` and the softmax losses, with the table's own padding id, policy and `max_norm`."""

    def _product_dtype(self) -> DTypeLike | None:
        """What the full loss multiplies in."""
        raise NotImplementedError

    def top_k(
        self,
        queries: ArrayLike,
        k: int,
        *,
        exclude: Bags | Keys | SplitKeys | Numbers | None = None,
        include: Bags | Keys | SplitKeys | Numbers | None = None,
        bias: ArrayLike | None = None,
    ) -> tuple[Any, Any]:
        """Finds the rows with the largest dot products with each query, as `jembed.top_k` does.

        An offloaded table is searched outside `jit`, by a walk over its whole store, and gives
        NumPy arrays. A virtual table gives int64 keys, and the lowest key wins a tie. Its frozen
        copy does the same, but under `jit` it gives them as `SplitKeys`. The ids of a table of 2³¹
        rows or more are int64 too.

        Args:
            queries: Float array of shape `[..., features]`.
            k: How many rows to find for each query, as a Python integer.
            exclude: The ids that each query must not get: `Bags` or `Keys` with one bag for each
                query, or an integer array of shape `[..., length]`. A frozen virtual table takes
                `Keys` or `SplitKeys`. An id that has no row is ignored.
            include: Each query's candidates, in the same form. Only their rows are read. An id that
                repeats counts once, and one that is also in `exclude` is left out.
            bias: Float array of shape `[num_embeddings]`, which is added to the scores.

        Returns:
            `(scores, ids)`, both of shape `[..., k]` with the best row first. If fewer than `k`
            rows remain for a query, its last places have the score -inf and the id -1.

        Raises:
            ValueError: If `k` is less than 1, more than `num_embeddings` or millions more than a
                virtual table's keys, the queries have another width than the rows, `exclude` or
                `include` does not have one bag for each query, or `bias` has the wrong shape.
            TypeError: If an offloaded table is searched under `jit`, or a virtual table gets a
                `bias`.

        Examples:
            >>> import jembed, numpy as np
            >>> from flax import nnx
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> embed = jembed.Embed(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
            >>> scores, ids = embed.top_k(np.array([[1.0, 1.0]]), 2)
            >>> scores.tolist(), ids.tolist()
            ([[11.0, 7.0]], [[2, 1]])
        """
        with self._looking_up():
            return self._kind().top_k(queries, k, exclude, include, bias)

    def softmax_cross_entropy(
        self,
        queries: ArrayLike,
        labels: Numbers,
        *,
        where: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        soft_cap: float | None = None,
        z_loss: float = 0.0,
        label_smoothing: float = 0.0,
    ) -> Array:
        """Computes the loss of a softmax over all the rows, as `jembed.softmax_cross_entropy` does.

        The queries and the rows are multiplied in the module's `dtype`, and summed in float32.
        Every row of this table gets a gradient. Under `jembed.grad`, no other table of a collection
        does.

        Args:
            queries: Float array of shape `[..., features]`.
            labels: The id of each query's right row, of shape `[...]`. The padding id masks a
                query.
            where: Booleans of the shape of `labels`, with false for a query to mask.
            bias: Float array of shape `[num_embeddings]`, which is added to the logits.
            soft_cap: A positive number. Each logit `s` becomes `soft_cap * tanh(s / soft_cap)`.
            z_loss: The weight with which `logsumexp(logits)**2` is added to the loss.
            label_smoothing: The share of the target that is spread evenly over the rows.

        Returns:
            The losses, of the shape of `labels`, with 0 for a masked query.

        Raises:
            IndexError: If a concrete label is out of range, unless `out_of_range` is "skip".
            ValueError: If the queries have another width than the rows, `labels`, `where` or `bias`
                has the wrong shape, or an option is out of its range.
            TypeError: If the table is offloaded or is a frozen virtual table, or an option is
                traced.

        Examples:
            >>> import jembed, numpy as np
            >>> from flax import nnx
            >>> rows = np.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
            >>> embed = jembed.Embed(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
            >>> round(float(embed.softmax_cross_entropy(np.array([2.0, 0.0]), 0)), 3)
            0.759
        """
        kind = self._kind()
        table = kind.as_array("take a softmax over all rows. Use sampled_softmax_cross_entropy")
        options = bias, soft_cap, z_loss, label_smoothing, self._product_dtype()
        return full_losses(table, kind.location, queries, kind.resolve_ids(labels), where, *options)

    def sampled_softmax_cross_entropy(
        self,
        queries: ArrayLike,
        labels: Slots | Numbers,
        negatives: Slots | Numbers,
        *,
        log_q: tuple[ArrayLike, ArrayLike] | None = None,
        where: ArrayLike | None = None,
        normalize: bool = False,
        temperature: ArrayLike = 1.0,
    ) -> Array:
        """Computes a sampled softmax loss, as `jembed.sampled_softmax_cross_entropy` does.

        For an offloaded table, the labels and the negatives are `Slots` of one batch of `prefetch`.
        A key that has no row counts as padding.

        Args:
            queries: Float array of shape `[..., features]`.
            labels: The id of each query's right row, of shape `[...]`. The padding id masks a
                query.
            negatives: Ids of shape `[samples]` for all the queries, or `[..., samples]` for each.
                The padding id and a query's own label are left out.
            log_q: The log-probabilities of drawing the labels and the negatives, as a pair. A
                `NegativeSampler` returns them.
            where: Booleans of the shape of `labels`, with false for a query to mask.
            normalize: Whether a logit is the cosine of the query and the row.
            temperature: A positive number that divides the logits. It may be traced.

        Returns:
            The losses, of the shape of `labels`, with 0 for a masked query.

        Raises:
            IndexError: If a concrete id is out of range, unless `out_of_range` is "skip".
            ValueError: If the queries have another width than the rows, another argument has the
                wrong shape, or `temperature` is not positive.
            TypeError: If an offloaded table gets anything but `Slots`.

        Examples:
            >>> import jembed, numpy as np
            >>> from flax import nnx
            >>> rows = np.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
            >>> embed = jembed.Embed(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
            >>> round(float(embed.sampled_softmax_cross_entropy(np.array([2.0, 0.0]), 0, [2])), 3)
            0.693
        """
        kind = self._kind()
        ids, location = map(kind.resolve_ids, (labels, negatives)), kind.location
        uses = {(is_for_evaluation(x), carried_rows(x) is None) for x in (labels, negatives)}
        if len(uses) > 1:
            raise ValueError(
                "the labels and the negatives come from different calls of prefetch. Put both in"
                " one batch."
            )
        if (table := carried_rows(labels)) is None:
            table = kind.variable.get_value()
        else:
            policy = IdPolicy(len(table), NO_ROW, table_name=location.policy.table_name)
            location = location._replace(window=Window(0, len(table)), policy=policy)
        table = stop_gradient_if(table, is_for_evaluation(labels))
        options = log_q, where, normalize, temperature
        return sampled_losses(table, location, queries, *ids, *options)  # type: ignore[call-arg]
