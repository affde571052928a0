"""Averages a loss and its gradients over microbatches, in the memory that one of them takes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jembed._autodiff._grad_arguments import Arguments
from jembed._autodiff._provenance import note_gradient
from jembed._autodiff._sparse_grad import is_sparse, is_zero, summed_over_first_axis, zero_gradient
from jembed._core._kernel_types import sum_dtype


def over_microbatches(of_one_batch: Callable, arguments: Arguments) -> tuple[Any, Any, list]:
    """`of_one_batch(arguments)` is `(loss, (aux, changed state), gradients)`, and so is this.

    A scan adds the dense gradients up. A sum of sparse ones grows, so it stacks those.
    """
    batches = arguments.microbatches()
    if len(counts := {len(array) for array in batches.values()}) != 1 or 0 in counts:
        raise ValueError(
            "with accumulate=True, the arrays that are not differentiated must share a first axis"
            f" of microbatches, but theirs have the lengths {sorted(counts)}. Close over any that"
            " are the same for all."
        )
    (count,) = counts

    def one(batch: dict, state: nnx.State) -> tuple:
        loss, (aux, changed), grads = of_one_batch(own := arguments.with_others(batch, state))
        return loss, aux, own.really_changed(changed), grads

    first = jax.tree.map(lambda array: array[0], batches)
    loss, _, changed, types = jax.eval_shape(lambda batch: one(batch, nnx.State({})), first)
    dense = {place: each for place, each in enumerate([*types, loss]) if not is_sparse(each)}

    def step(carry: tuple, batch: dict) -> tuple:
        loss, aux, changed, grads = one(batch, carry[1])
        values = [*grads, loss]
        sums = {at: own + values[at].astype(own.dtype) for at, own in carry[0].items()}
        sparse = [each if is_sparse(each) else None for each in grads]
        return (sums, nnx.merge_state(carry[1], changed)), (aux, sparse)

    zeros = {place: jnp.zeros_like(each, _wide(each)) for place, each in dense.items()}
    scanned: Any = lax.scan(step, (zeros, arguments.before(changed)), batches)
    (sums, changed), (aux, stacked) = scanned

    def mean(place: int, like: Any) -> Any:
        if is_zero(like):
            return zero_gradient(like.shape, like.dtype)
        if is_sparse(like):
            return summed_over_first_axis(stacked[place]) / count
        return note_gradient((sums[place] / count).astype(like.dtype))

    *grads, loss = (mean(*each) for each in enumerate([*types, loss]))
    return loss, (aux, changed), grads


def _wide(like: Any) -> Any:
    return sum_dtype(like.dtype) if jnp.issubdtype(like.dtype, jnp.floating) else like.dtype
