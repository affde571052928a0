"""jembed.grad and jembed.value_and_grad."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jembed._autodiff._factored import Factored
from jembed._autodiff._grad_arguments import Arguments
from jembed._autodiff._provenance import note_gradient, shapes_judged_dense
from jembed._autodiff._sparse_eval import Evaluator
from jembed._autodiff._sparse_grad import from_entries, rerouted, zero_gradient
from jembed._autodiff._sparse_rules import RULES
from jembed._core._inputs import is_traced
from jembed._core._varying import varying_at_most, varying_axes
from jembed._tables._leaves import Leaf
from jembed.sharding._mapping import axes_by_dimension
from jembed.sharding._route import Route

Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def value_and_grad(
    fun: Callable | None = None, argnums: Argnums = 0, has_aux: bool = False
) -> Callable:
    """Makes a function that returns the loss and its gradient, which is sparse for tables.

    It takes the place of `nnx.value_and_grad` and `jax.value_and_grad`. The gradient is a
    `SparseGrad` for every array that the loss reads only through jembed's lookups, also inside
    `jit`, `remat`, `scan` and `shard_map`, and after a cast or a product with a scalar. Any other
    use of a table gives its dense gradient. If that looks like an accident on a large table, a
    `PerformanceWarning` says why. An array that the loss does not read has a `SparseGrad` that
    touches no row, unless it is in an NNX variable that is no table.

    Args:
        fun: A function that returns a scalar loss, or `(loss, aux)` with `has_aux`. Its arguments
            may be plain pytrees or NNX modules, whose changes of state are kept. Leave it out to
            get a decorator.
        argnums: The position of the argument to differentiate, or a sequence of positions. A
            module's gradient is an `nnx.State` of its `nnx.Param`s, or of what an `nnx.DiffState`
            in place of the position selects.
        has_aux: Whether `fun` returns `(loss, aux)`.

    Returns:
        A function with the arguments of `fun` that returns `(loss, gradient)`, or
        `((loss, aux), gradient)` with `has_aux`. For a sequence of `argnums`, the gradient is a
        tuple.

    Raises:
        TypeError: When the returned function is called, if the loss is not a float scalar, a
            differentiated input does not hold floats, or `argnums` names an argument that the call
            lacks.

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
        return functools.partial(value_and_grad, argnums=argnums, has_aux=has_aux)

    @functools.wraps(fun)
    def with_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        arguments = Arguments(args, kwargs, argnums)

        def loss_of(*leaves: Any) -> tuple[Any, Any]:
            out, changed_state = arguments.call(fun, leaves)
            if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
                raise TypeError("with has_aux=True, the function must return (loss, aux).")
            loss, aux = out if has_aux else (out, None)
            return _check_loss(loss), (aux, changed_state)

        loss, (aux, changed_state), grads = _differentiate(
            loss_of, arguments.leaves, arguments.described
        )
        arguments.keep(changed_state)
        return ((loss, aux) if has_aux else loss), arguments.gradients(grads)

    return with_gradient


def grad(fun: Callable | None = None, argnums: Argnums = 0, has_aux: bool = False) -> Callable:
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

    Returns:
        A function with the arguments of `fun` that returns the gradient, or `(gradient, aux)` with
        `has_aux`. For a sequence of `argnums`, the gradient is a tuple.

    Raises:
        TypeError: When the returned function is called, if the loss is not a float scalar, a
            differentiated input does not hold floats, or `argnums` names an argument that the call
            lacks.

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
        return functools.partial(grad, argnums=argnums, has_aux=has_aux)
    with_value = value_and_grad(fun, argnums, has_aux)

    @functools.wraps(fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = with_value(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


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

    def whole(*leaves: Any) -> tuple:
        loss, backward, aux = jax.vjp(loss_of, *leaves, has_aux=True)
        return loss, aux, backward(jnp.ones_like(loss))

    if any(map(is_traced, leaves)):
        loss, aux, grads = _evaluate(evaluator, whole, leaves)
    else:
        # Outside jit the loss runs on real values, as under jax.grad, and nothing is donated.
        loss, backward, aux = jax.vjp(loss_of, *leaves, has_aux=True)
        try:
            one = jnp.ones_like(loss)
            _, _, grads = _evaluate(evaluator, lambda one: ((), (), backward(one)), [one])
        except ValueError:
            if all(aval.memory_space == jax.memory.Space.Device for aval in avals):
                raise
            # JAX cannot transpose a scan over an array on the host, unless a trace retypes that.
            loss, aux, grads = _evaluate(evaluator, whole, leaves)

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
            entries, value.shape, num_rows, value.dtype, implementation, value.route
        )
        axes = axes_by_dimension(aval.sharding.spec)
        if value.route is None and aval.shape == value.matrix_shape and any(axes):
            rows, columns = axes
            return rerouted(grad, Route(aval.sharding.mesh, rows, columns, delivered=True))
        return grad

    return loss, aux, list(map(finish, grads, avals, described))


def _evaluate(evaluator: Evaluator, function: Callable, arguments: Sequence[Any]) -> tuple:
    """`function(*arguments)`, which is (loss, aux, grads), with grads that may be `Factored`."""
    traced: dict[str, Any] = {}

    def flat(*arguments: Any) -> tuple[list, Sequence]:
        *values, grads = function(*arguments)
        # Aux may hold strings and such, which a jaxpr cannot return.
        leaves, traced["tree"] = jax.tree.flatten(values)
        traced["leaves"] = leaves
        return [leaf for leaf in leaves if is_traced(leaf)], grads

    jaxpr = jax.make_jaxpr(flat)(*arguments)
    results = iter(zip(evaluator.run(jaxpr, arguments), jaxpr.out_avals, strict=True))

    def next_array() -> jax.Array:
        value, aval = next(results)
        return jnp.asarray(evaluator.dense(value, None, aval))

    leaves = [next_array() if is_traced(leaf) else leaf for leaf in traced["leaves"]]
    return *traced["tree"].unflatten(leaves), [value for value, _ in results]
