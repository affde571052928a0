"""jembed.grad and jembed.value_and_grad."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jembed._autodiff._factored import Factored
from jembed._autodiff._grad_arguments import Arguments
from jembed._autodiff._microbatches import over_microbatches
from jembed._autodiff._provenance import note_gradient, shapes_judged_dense
from jembed._autodiff._sparse_eval import Evaluator
from jembed._autodiff._sparse_grad import from_entries, rerouted, zero_gradient
from jembed._autodiff._sparse_rules import RULES
from jembed._autodiff._views import in_place, may_copy_tables
from jembed._core import _jaxprs
from jembed._core._inputs import is_traced
from jembed._core._varying import varying_at_most, varying_axes
from jembed._tables._leaves import Leaf
from jembed.sharding._mapping import axes_by_dimension
from jembed.sharding._route import Route

Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def value_and_grad(
    fun: Callable | None = None,
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    accumulate: bool = False,
) -> Callable:
    """Makes a function that returns the loss and its gradient, which is sparse for tables.

    It takes the place of `nnx.value_and_grad` and `jax.value_and_grad`. The gradient is a
    `SparseGrad` for every array that the loss reads only through jembed's lookups, also inside
    `jit`, `remat`, `scan`, `cond` and `shard_map`, in a table that `scan` or `vmap` has stacked,
    and after a cast or a product with a scalar. Under `jit`, none of those copies the table. Any
    other use of a table gives its dense gradient. If that looks like an accident on a large table,
    a `PerformanceWarning` says why. An array that the loss does not read has a `SparseGrad` that
    touches no row, unless it is in an NNX variable that is no table.

    Args:
        fun: A function that returns a scalar loss, or `(loss, aux)` with `has_aux`. Its arguments
            may be plain pytrees or NNX modules, whose changes of state are kept. Leave it out to
            get a decorator.
        argnums: The position of the argument to differentiate, or a sequence of positions. A
            module's gradient is an `nnx.State` of its `nnx.Param`s, or of what an `nnx.DiffState`
            in place of the position selects.
        has_aux: Whether `fun` returns `(loss, aux)`.
        accumulate: Whether the other arguments' arrays have a first axis of microbatches. `fun`
            then gets one at a time, and each sees the changes of state of those before it. The loss
            and the gradient are means over them, and `aux` is stacked. Scalars are passed to all.

    Returns:
        A function with the arguments of `fun` that returns `(loss, gradient)`, or
        `((loss, aux), gradient)` with `has_aux`. For a sequence of `argnums`, the gradient is a
        tuple.

    Raises:
        TypeError: When the returned function is called, if the loss is not a float scalar, a
            differentiated input does not hold floats, or `argnums` names an argument that the call
            lacks.
        ValueError: With `accumulate`, if the arrays do not share a first axis.

    Examples:
        >>> import jembed, numpy as np
        >>> from flax import nnx
        >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> embed = jembed.Embed(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
        >>> loss, grads = jembed.value_and_grad(lambda embed: embed([2, 0, 2]).sum())(embed)
        >>> float(loss), grads["embedding"][...]
        (25.0, SparseGrad(shape=(3, 2), dtype=float32))
    """
    if fun is None:
        return functools.partial(
            value_and_grad, argnums=argnums, has_aux=has_aux, accumulate=accumulate
        )

    def of_one_batch(arguments: Arguments) -> tuple[Any, Any, list]:
        def loss_of(*leaves: Any) -> tuple[Any, Any]:
            out, changed_state = arguments.call(fun, leaves)
            if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
                raise TypeError("with has_aux=True, the function must return (loss, aux).")
            loss, aux = out if has_aux else (out, None)
            return _check_loss(loss), (aux, changed_state)

        return _differentiate(loss_of, arguments.leaves, arguments.described)

    @functools.wraps(fun)
    def with_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        arguments = Arguments(args, kwargs, argnums)
        run = functools.partial(over_microbatches, of_one_batch) if accumulate else of_one_batch
        loss, (aux, changed_state), grads = run(arguments)
        arguments.keep(changed_state)
        return ((loss, aux) if has_aux else loss), arguments.gradients(grads)

    return with_gradient


def grad(
    fun: Callable | None = None,
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    accumulate: bool = False,
) -> Callable:
    """Makes a function that returns the gradient of a loss, which is sparse for tables.

    It takes the place of `nnx.grad` and `jax.grad`. The gradient is a `SparseGrad` for every array
    that the loss reads only through jembed's lookups, and dense for any other. `value_and_grad` has
    the details, and also returns the loss.

    Args:
        fun: A function that returns a scalar loss, or `(loss, aux)` with `has_aux`. Its arguments
            may be plain pytrees or NNX modules, whose changes of state are kept. Leave it out to
            get a decorator.
        argnums: The position of the argument to differentiate, or a sequence of positions. A
            module's gradient is an `nnx.State` of its `nnx.Param`s, or of what an `nnx.DiffState`
            in place of the position selects.
        has_aux: Whether `fun` returns `(loss, aux)`.
        accumulate: Whether the other arguments' arrays have a first axis of microbatches. `fun`
            then gets one at a time, and each sees the changes of state of those before it. The loss
            and the gradient are means over them, and `aux` is stacked. Scalars are passed to all.

    Returns:
        A function with the arguments of `fun` that returns the gradient, or `(gradient, aux)` with
        `has_aux`. For a sequence of `argnums`, the gradient is a tuple.

    Raises:
        TypeError: When the returned function is called, if the loss is not a float scalar, a
            differentiated input does not hold floats, or `argnums` names an argument that the call
            lacks.
        ValueError: With `accumulate`, if the arrays do not share a first axis.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> grad
        SparseGrad(shape=(3, 2), dtype=float32)
        >>> grad.to_dense().tolist()
        [[1.0, 1.0], [0.0, 0.0], [2.0, 2.0]]
    """
    if fun is None:
        return functools.partial(grad, argnums=argnums, has_aux=has_aux, accumulate=accumulate)
    with_value = value_and_grad(fun, argnums, has_aux, accumulate=accumulate)

    @functools.wraps(fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = with_value(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


def without_table_copies(fun: Callable) -> Callable:
    """Makes a function whose lookups copy no table, as those under `jembed.grad` do not.

    A kernel needs its table as one whole array. So XLA copies a table that is cast or scaled before
    a lookup, and each layer of one that a `scan` goes over. Wrap an evaluation or a server's
    function in this, inside `jit`, and its lookups read the original instead.

    Args:
        fun: Any function that can be traced. Its arguments may be plain pytrees or NNX modules,
            whose changes of state are kept.

    Returns:
        A function that computes the same.

    Examples:
        >>> import jembed, jax, jax.numpy as jnp
        >>> @jax.jit
        ... @jembed.without_table_copies
        ... def of_each_layer(tables, ids):
        ...     return jax.lax.map(lambda table: jembed.embedding(table, ids), tables)
        >>> of_each_layer(jnp.arange(6.0).reshape(2, 3, 1), jnp.array([2])).tolist()
        [[[2.0]], [[5.0]]]
    """

    @functools.wraps(fun)
    def in_the_originals(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs, ())
        result, changed_state = in_place(lambda: arguments.call(fun, ()))
        arguments.keep(changed_state)
        return result

    return in_the_originals


def _check_loss(loss: Any) -> Any:
    if not isinstance(loss, jax.Array | float) and not hasattr(loss, "dtype"):
        hint = " To return more than the loss, pass has_aux=True." * isinstance(loss, tuple)
        raise TypeError(f"the loss must be a scalar, but it is a {type(loss).__name__}.{hint}")
    aval = jax.typeof(loss)
    if aval.shape != () or not jnp.issubdtype(aval.dtype, jnp.floating):
        raise TypeError(f"the loss must be a float scalar, but it is {aval.str_short()}.")
    return loss


def _differentiate(
    loss_of: Callable, leaves: Sequence[Any], described: Sequence[Leaf]
) -> tuple[Any, Any, list]:
    avals = [jax.typeof(leaf) for leaf in leaves]
    for aval in avals:
        if not jnp.issubdtype(aval.dtype, jnp.inexact):
            raise TypeError(f"only floats have a gradient, but an input is {aval.str_short()}.")
    evaluator = Evaluator(RULES, {aval.shape for aval in avals if aval.ndim > 0})

    def whole(loss_of: Callable, *leaves: Any) -> tuple:
        loss, backward, aux = jax.vjp(loss_of, *leaves, has_aux=True)
        return loss, aux, backward(jnp.ones_like(loss))

    if any(map(is_traced, leaves)):
        traced = _jaxprs.trace(functools.partial(whole, loss_of), leaves)
        if may_copy_tables(traced[0]):
            traced = _jaxprs.trace(
                functools.partial(whole, functools.partial(in_place, loss_of)), leaves
            )
        loss, aux, grads = _evaluate(evaluator, traced, leaves)
    else:
        # Outside jit the loss runs on real values, as under jax.grad, and nothing is donated.
        loss, backward, aux = jax.vjp(loss_of, *leaves, has_aux=True)
        try:
            one = [jnp.ones_like(loss)]
            _, _, grads = _evaluate(
                evaluator, _jaxprs.trace(lambda one: ((), (), backward(one)), one), one
            )
        except ValueError:
            if all(aval.memory_space == jax.memory.Space.Device for aval in avals):
                raise
            # JAX cannot transpose a scan over an array on the host, unless a trace retypes that.
            traced = _jaxprs.trace(functools.partial(whole, loss_of), leaves)
            loss, aux, grads = _evaluate(evaluator, traced, leaves)

    zero = evaluator.zero_after_lookups()

    def finish(value: Any, aval: Any, leaf: Leaf) -> Any:
        is_unused = isinstance(value, Factored) and not value.terms
        if is_unused and not leaf.is_dense and not (leaf.is_table and aval.ndim == 2):
            # A plain array may be a table too, whose rule would take zeros to touch every row.
            return zero_gradient(aval.shape, aval.dtype)
        if not isinstance(value, Factored) or (is_unused and leaf.is_dense):
            shapes_judged_dense.add(aval.shape)
            dense = jnp.asarray(evaluator.dense(value, None, aval))
            return note_gradient(dense)
        entries = value.entries()
        # The targets stay as the lookup had them, so that XLA merges what both compute from them.
        after_lookups = varying_at_most(zero, varying_axes(entries.sources))
        entries = entries._replace(sources=entries.sources + after_lookups)
        num_rows, implementation = value.matrix_shape[0], value.implementation
        grad = from_entries(
            entries, value.shape, num_rows, value.dtype, implementation, value.route, value.layers
        )
        axes = axes_by_dimension(aval.sharding.spec)
        if value.route is None and aval.shape == value.matrix_shape and any(axes):
            rows, columns = axes
            return rerouted(grad, Route(aval.sharding.mesh, rows, columns, delivered=True))
        return grad

    return loss, aux, list(map(finish, grads, avals, described))


def _evaluate(
    evaluator: Evaluator, traced: tuple[Any, Callable], arguments: Sequence[Any]
) -> tuple:
    """The traced (loss, aux, grads), with grads that may be `Factored`."""
    jaxpr, rebuild = traced
    results = evaluator.run(jaxpr, arguments)
    *_, grads = rebuild(results)
    pairs = zip(results, jaxpr.out_avals, strict=True)
    # The gradients come last among the results.
    count = len(results) - sum(any(grad is result for result in results) for grad in grads)
    values = [
        jnp.asarray(evaluator.dense(value, None, aval)) for value, aval in list(pairs)[:count]
    ]
    return rebuild([*values, *results[count:]])
