"""Operations that `jembed.export` stores by name, and that a `Server` runs with its own kernels.

So an export depends on no kernel's calling convention, and on no size that an operation needs to
know. The names of the operations and of their arguments are part of the export format.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jembed._core._inputs import is_tracing

F = TypeVar("F", bound=Callable)
StandIn = Callable[[str, dict[str, Any], Sequence[Any]], Sequence[Array]]
"""Takes an operation's name, its arguments and its results' types, and traces a placeholder."""

OPERATIONS: dict[str, Callable] = {}
"""Each takes its arguments by name."""
_stand_in: contextvars.ContextVar[StandIn | None] = contextvars.ContextVar("stand_in", default=None)


@contextlib.contextmanager
def deferring_to(stand_in: StandIn) -> Iterator[None]:
    token = _stand_in.set(stand_in)
    try:
        yield
    finally:
        _stand_in.reset(token)


def is_deferring(context: mlir.LoweringRuleContext) -> bool:
    return _stand_in.get() is not None and context.module_context.lowering_parameters.for_export


def lower_placeholder(
    context: mlir.LoweringRuleContext, values: Sequence, name: str, arguments_of: Callable
) -> Any:
    """`arguments_of` takes the primitive's operands."""
    stand_in = cast(StandIn, _stand_in.get())
    return mlir.lower_fun(
        lambda *arrays: stand_in(name, arguments_of(*arrays), context.avals_out),
        multiple_results=True,
    )(context, *values)


def deferred(name: str, results: Callable[..., Any]) -> Callable[[F], F]:
    """For a function without derivatives. `results` takes its arguments, and gives their types."""

    def decorate(function: F) -> F:
        OPERATIONS[name], signature = function, inspect.signature(function)

        @functools.wraps(function)
        def call(*given: Any, **named: Any) -> Any:
            if _stand_in.get() is None or not is_tracing((given, named)):
                return function(*given, **named)
            arguments = signature.bind(*given, **named).arguments
            leaves, tree = jax.tree.flatten(dict(arguments))
            arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, Array | np.ndarray)}
            places, rest = list(arrays), [None if i in arrays else x for i, x in enumerate(leaves)]

            def arguments_of(*operands: Array) -> dict[str, Any]:
                new = dict(zip(places, operands, strict=True))
                return tree.unflatten(new.get(i, leaf) for i, leaf in enumerate(rest))

            types, structure = jax.tree.flatten(results(**arguments))
            return structure.unflatten(
                operation.bind(
                    *lax.stop_gradient([*arrays.values()]),
                    name=name,
                    arguments_of=arguments_of,
                    types=tuple(ShapedArray(each.shape, each.dtype) for each in types),
                )
            )

        return cast(F, call)

    return decorate


def _run(*arrays: Array, name: str, arguments_of: Callable, types: Any) -> list[Array]:
    return jax.tree.leaves(OPERATIONS[name](**arguments_of(*arrays)))


def _lower(context: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
    if is_deferring(context):
        return lower_placeholder(context, values, params["name"], params["arguments_of"])
    # jit has kept a trace that was made during an export.
    return mlir.lower_fun(functools.partial(_run, **params), True)(context, *values)


def _batch(arrays: Sequence, axes: Sequence, **params: Any) -> tuple[list, list]:
    def one(parts: list) -> list[Array]:
        own = (whole if part is None else part for whole, part in zip(arrays, parts, strict=True))
        return operation.bind(*own, **params)

    pairs = zip(arrays, axes, strict=True)
    results = lax.map(one, [a if a is None else jax.numpy.moveaxis(x, a, 0) for x, a in pairs])
    return results, [0] * len(results)


operation = Primitive("jembed_operation")
operation.multiple_results = True
operation.def_impl(_run)
operation.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(operation, _lower)
batching.primitive_batchers[operation] = _batch
