"""An optax transformation as a flat list of operations, to see what it does before it runs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.extend.core import JaxprEqn

from jembed._core import _jaxprs

DENSE_ONLY_SCOPE = "jembed_dense_only"
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    shape: tuple[int, ...]
    constant: Any = None
    """The number, if it is one that the program has in it."""


class Operation(NamedTuple):
    name: str
    params: Mapping[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    is_dense_only: bool


class Program(NamedTuple):
    """The bodies of calls are inlined, and so are both branches of a `cond`."""

    arguments: Any
    operations: list[Operation]
    results: Any


def shapes_of(tree: Any) -> Any:
    """Without shardings, which say nothing about what is computed."""

    def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
        leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.shape, dtype)

    return jax.tree.map(shape_of, tree)


def trace(function: Callable, *arguments: Any) -> Program:
    """`arguments` and the results are pytrees, which the program has with `Value`s as leaves."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    values = jax.tree.map(lambda leaf: Value(leaf.shape), arguments)
    operations: list[Operation] = []
    outputs = _inline(jaxpr, jax.tree.leaves(values), operations, False)
    return Program(values, operations, jax.tree.structure(results).unflatten(outputs))


def _inline(jaxpr: Any, arguments: Sequence, operations: list, is_dense_only: bool) -> list[Value]:
    def handle(eqn: JaxprEqn, inputs: list[Any]) -> list[Value]:
        name, inputs = eqn.primitive.name, [*map(_as_value, inputs)]
        is_marked = is_dense_only or DENSE_ONLY_SCOPE in str(eqn.source_info.name_stack)
        if name in _CALLS:
            body = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
            return _inline(body, inputs, operations, is_marked)
        outputs = [Value(getattr(var.aval, "shape", ())) for var in eqn.outvars]
        if name == "cond":
            branches = [
                _inline(b, inputs[1:], operations, is_marked) for b in eqn.params["branches"]
            ]
            for output, *cases in zip(outputs, *branches, strict=True):
                operations.append(
                    Operation("select_n", {}, [inputs[0], *cases], [output], is_marked)
                )
        else:
            operations.append(Operation(name, eqn.params, inputs, outputs, is_marked))
        return outputs

    return [*map(_as_value, _jaxprs.evaluate(jaxpr, arguments, handle))]


def _as_value(value: Any) -> Value:
    if isinstance(value, Value):
        return value
    shape = np.shape(value)
    try:
        return Value(shape, None if shape else np.asarray(value).item())
    except TypeError:  # It is traced, or a random key.
        return Value(shape)


def with_stand_ins(attempt: Callable[[Mapping[str, Any]], Any]) -> Any:
    """`attempt(options)` before a step has given its keyword arguments; None if it needs them."""
    for options in ({}, {"value": np.float32(1)}):
        try:
            return attempt(options)
        except TypeError as error:
            if "required keyword-only argument" not in str(error):
                raise
    return None


def updating(tx: Any, options: Mapping[str, Any]) -> Callable:
    """`(grads, state, params) -> (changes, state)`."""
    update = optax.with_extra_args_support(tx).update if options else tx.update
    return lambda grads, state, params: update(grads, state, params, **options)


def has_state(state: Any, kinds: type | tuple[type, ...]) -> bool:
    """Whether a part of an optax state is of one of these types."""

    def is_kind(part: Any) -> bool:
        return isinstance(part, kinds)

    return any(map(is_kind, jax.tree.leaves(state, is_leaf=is_kind)))


HOLDING_BACK = (optax.MultiStepsState, optax.ApplyEvery)
