"""The forward and the backward pass. Each walks blocks along the diagonal, and keeps no scores.

The arrays are [parts, blocks, block, heads, width]. The loops are outside the `vmap` over the
parts, and a step is inside it. So a mesh needs no `shard_map`, which on Explicit axes would refuse
a bias that closes over an array, and the heads may be sharded too.

A step's scores are [keys, queries]. So no product needs them transposed, which XLA does slowly.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._attention._bias import Bias
from jembed._attention._blocks import Pairs, Schedule, add_rows, common_reach, rows_of
from jembed._core._kernel_types import sum_dtype
from jembed._core._varying import vary_alike


class Settings(NamedTuple):
    max_length: int
    scale: float
    is_softmax: bool
    bias: Bias | None


class Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    schedule: Schedule
    bounds: Array
    """The first and the last place of the part, in the whole batch."""
    bias_arrays: list[Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(settings: Settings, inputs: Inputs) -> Array:
    return _forward(settings, inputs)[0]


def _product(first: Array, second: Array) -> Array:
    """In the narrower dtype, with wide sums."""
    dtype = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    first, second = first.astype(dtype), second.astype(dtype)
    return jnp.matmul(first, second, preferred_element_type=sum_dtype(dtype))


def _bias_of(settings: Settings, own: Inputs, pairs: Pairs, arrays: list[Array]) -> Any:
    if settings.bias is None:
        return 0.0
    start, end = own.bounds
    queries, keys = (jnp.clip(start + each, start, end) for each in pairs.places(own.q.shape[1]))
    return settings.bias(arrays, queries, keys).astype(sum_dtype(own.q.dtype))


def _walk(
    inputs: Inputs,
    in_step: bool,
    totals: Any,
    begin: Callable,
    step: Callable,
    end: Callable,
    *more: Any,
) -> Any:
    """For each group of queries: `begin`, a `step` for each distance of the keys, and `end`."""
    reach = common_reach(inputs.schedule, in_step)

    def of_group(index: Array, totals: Any) -> Any:
        queries = lax.dynamic_index_in_dim(inputs.schedule.groups, index, 1, keepdims=False)
        before, after = reach[index]
        given, state = jax.vmap(begin)(inputs, queries, *more)

        def at_distance(distance: Array, carried: tuple) -> tuple:
            pairs = jax.vmap(Pairs.at, (0, None))(queries, distance)
            return jax.vmap(step)(inputs, pairs, given, *carried)

        state, totals = lax.fori_loop(-before, after + 1, at_distance, (state, totals))
        return jax.vmap(end)(queries, state, totals)

    # The groups with no query come last.
    count = jnp.sum(reach[:, 0] >= 0, dtype=np.int32)
    return lax.fori_loop(np.int32(0), count, of_group, totals)


def _forward(settings: Settings, inputs: Inputs) -> tuple[Array, Array | None]:
    """The result, and for a softmax the logarithm of each query's sum."""
    wide = sum_dtype(inputs.v.dtype)
    lowest = np.finfo(wide).min

    def begin(own: Inputs, queries: Array) -> tuple:
        q = rows_of(own.q, queries, own.schedule).mT
        out = jnp.zeros_like(rows_of(own.v, queries, own.schedule).mT, wide)
        sums = jnp.zeros_like(out[..., :1, :])
        return q, (out, sums + lowest, sums) if settings.is_softmax else (out,)

    def step(own: Inputs, pairs: Pairs, q: Array, state: tuple, totals: Any) -> tuple:
        k, v = (rows_of(array, pairs.keys, own.schedule) for array in (own.k, own.v))
        scores = settings.scale * _product(k, q)
        scores += _bias_of(settings, own, pairs, own.bias_arrays)
        mask = pairs.mask(own.schedule)
        if not settings.is_softmax:
            weights = jnp.where(mask, jax.nn.silu(scores), 0)
            return (state[0] + _product(v.mT, weights),), totals
        out, most, sums = state
        scores = jnp.where(mask, scores, -np.inf)
        new_most = jnp.maximum(most, scores.max(axis=-2, keepdims=True))
        weights, kept = jnp.exp(scores - new_most), jnp.exp(most - new_most)
        out = out * kept + _product(v.mT, weights)
        return (out, new_most, sums * kept + weights.sum(axis=-2, keepdims=True)), totals

    def end(queries: Array, state: tuple, totals: tuple) -> tuple:
        if not settings.is_softmax:
            return add_rows(totals[0], queries, state[0].mT / settings.max_length), None
        out, most, sums = state
        sees_any = sums != 0
        sums = jnp.where(sees_any, sums, 1)
        log_sums = jnp.where(sees_any, most + jnp.log(sums), 0)
        return add_rows(totals[0], queries, (out / sums).mT), add_rows(
            totals[1], queries, log_sums.mT
        )

    log_sums = jnp.zeros_like(inputs.v[..., :1], wide) if settings.is_softmax else None
    totals = vary_alike((jnp.zeros_like(inputs.v), log_sums), inputs)
    return _walk(inputs, False, totals, begin, step, end)


@jax.tree_util.register_static
class _Learned(tuple):
    """The indices of those arrays of the bias that need a gradient."""


def _forward_and_residuals(settings: Settings, primals: Any) -> tuple[Array, tuple]:
    inputs = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    learned = _Learned(
        index
        for index, own in enumerate(primals.bias_arrays)
        if own.perturbed and jnp.issubdtype(own.value.dtype, jnp.floating)
    )
    out, log_sums = _forward(settings, inputs)
    return out, (inputs, learned, out if settings.is_softmax else None, log_sums)


def _backward(settings: Settings, residuals: tuple, by_out: Array) -> tuple[Inputs]:
    inputs, learned, out, log_sums = residuals
    wide = sum_dtype(inputs.v.dtype)

    def begin(own: Inputs, queries: Array, saved: tuple) -> tuple:
        q, by_out, out, log_sums = jax.tree.map(
            lambda array: rows_of(array, queries, own.schedule), (own.q, *saved)
        )
        if settings.is_softmax:
            # The mean, by a query's weights, of the derivatives by them. Without the barrier, XLA
            # sums along the last axis, which on a CPU takes a quarter of the whole time.
            terms = lax.optimization_barrier((by_out.astype(wide) * out.astype(wide)).mT)
            of_softmax = terms.sum(axis=-2, keepdims=True), log_sums.mT
        else:
            by_out, of_softmax = by_out / settings.max_length, None
        return (q, q.mT, by_out, by_out.mT, of_softmax), jnp.zeros_like(q.mT, wide)

    def step(own: Inputs, pairs: Pairs, given: tuple, by_q: Array, totals: tuple) -> tuple:
        q, q_columns, by_out, by_out_columns, of_softmax = given
        all_by_q, by_k, by_v, by_arrays = totals
        k, v = (rows_of(array, pairs.keys, own.schedule) for array in (own.k, own.v))
        products, mask = settings.scale * _product(k, q_columns), pairs.mask(own.schedule)

        def scores_of(arrays: dict[int, Array]) -> Array:
            every = [arrays.get(index, array) for index, array in enumerate(own.bias_arrays)]
            return products + _bias_of(settings, own, pairs, every)

        scores, pull_back = jax.vjp(scores_of, {index: own.bias_arrays[index] for index in learned})
        by_weights = _product(v, by_out_columns)
        if settings.is_softmax:
            mean, log_sums = of_softmax
            weights = jnp.where(mask, jnp.exp(scores - log_sums), 0)
            by_scores = jnp.where(mask, weights * (by_weights - mean), 0)
        else:
            gate = jax.nn.sigmoid(scores)
            weights = jnp.where(mask, scores * gate, 0)
            by_scores = jnp.where(mask, by_weights * (gate + weights * (1 - gate)), 0)
        by_k = add_rows(by_k, pairs.keys, settings.scale * _product(by_scores, q))
        by_v = add_rows(by_v, pairs.keys, _product(weights, by_out))
        by_arrays = jax.tree.map(
            lambda a, b: a + b.astype(a.dtype), by_arrays, *pull_back(by_scores)
        )
        return by_q + _product(k.mT, by_scores), (all_by_q, by_k, by_v, by_arrays)

    def end(queries: Array, by_q: Array, totals: tuple) -> tuple:
        return add_rows(totals[0], queries, settings.scale * by_q.mT), *totals[1:]

    arrays = {index: inputs.bias_arrays[index] for index in learned}
    sums = jax.tree.map(
        lambda a: jnp.zeros_like(a, sum_dtype(a.dtype)), (inputs.k, inputs.v, arrays)
    )
    # Inside a shard_map, each step sums the bias's gradient over the devices.
    by_q, *sums = _walk(
        inputs, bool(learned), (jnp.zeros_like(inputs.q), *sums), begin, step, end,
        (by_out, out, log_sums),
    )  # fmt: skip
    by_k, by_v, by_arrays = jax.tree.map(
        lambda own, like: own.astype(like.dtype), sums, [inputs.k, inputs.v, arrays]
    )
    by_bias = [by_arrays.get(index) for index in range(len(inputs.bias_arrays))]
    return (Inputs(by_q, by_k, by_v, None, None, by_bias),)  # type: ignore[arg-type]


attend.defvjp(_forward_and_residuals, _backward, symbolic_zeros=True)
