"""A JAX primitive whose operands are a pytree, and which lowers to an implementation's kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from jembed._core._deferred import OPERATIONS, is_deferring, lower_placeholder
from jembed._core._host_reports import can_report
from jembed._core._kernel_types import IdPolicy
from jembed._core._varying import vary_alike, vary_along, without_varying_axes
from jembed._kernels import _implementations, _xla_kernels


class RowPrimitive:
    """Subclasses state an operation on whole operands; this class flattens them for JAX."""

    exchange: Callable
    """Takes a route and the operands. The primitives know nothing of meshes; `sharding` sets it."""
    exports_as_xla = False
    """Users list the custom calls that an export may have, so no new one may appear there."""
    is_deferred = False
    """Whether `jembed.export` stores it by name. Its params are then part of that format."""

    def __init__(self, name: str) -> None:
        """`name` is that of the operation in `Kernels`."""
        self.name = name
        self.primitive = primitive = Primitive(f"jembed_{name}")
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[primitive] = self._flat_jvp
        ad.primitive_transposes[primitive] = self._flat_transpose
        batching.primitive_batchers[primitive] = self._flat_batch
        for platform in ("cpu", "cuda", None):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)
        if self.is_deferred:
            OPERATIONS[name] = lambda operands, **params: self(*operands, **params)

    def register_exchange(self, exchange: Callable) -> Callable:
        self.exchange = exchange
        return exchange

    def results(self, *operands: Any, **params: Any) -> Any:
        """The pytree of ShapeDtypeStructs that the operation returns."""
        raise NotImplementedError

    def run(self, kernels: Any, *operands: Any, **params: Any) -> Any:
        """The operation itself, which is traced when it is lowered."""
        return getattr(kernels, self.name)(*operands, **params)

    def batch(self, size: int, operands: tuple, batched: tuple, **params: Any) -> Any:
        """Does `size` operations. Operands that are `batched`, and all results, have that axis."""
        return lax.map(lambda one: self(*one, **params), with_batch_axis(size, operands, batched))

    def jvp(self, operands: tuple, tangents: tuple, **params: Any) -> tuple[Any, Any]:
        """The results and their tangents, of which a zero one is None. This default is XLA's."""
        del params["implementation"]
        return jvp_of(functools.partial(self.run, _xla_kernels, **params), operands, tangents)

    def transpose(self, cotangent: Array, operands: tuple, **params: Any) -> Array:
        """The cotangent of the one undefined operand, given that of the first result."""
        raise NotImplementedError(f"{self.primitive} is not linear")

    def before_lowering(
        self, context: mlir.LoweringRuleContext, operands: tuple, params: dict
    ) -> None:
        """A chance to look at the whole program, and to warn of what it will cost."""

    def run_routed(self, route: Any, *operands: Any, **params: Any) -> Any:
        """`run` for a table whose rows are on other devices, as the param `route` says."""
        return self.exchange(route, *operands, **params)

    def before_routing(self, context: Any, operands: tuple, route: Any, params: dict) -> None:
        """`before_lowering`, where there is a route."""

    def __call__(self, *operands: Any, **params: Any) -> Any:
        if params.get("route") is None:
            params.pop("route", None)
            operands = vary_alike(operands)
        leaves, tree = jax.tree.flatten(operands)
        results = self.primitive.bind(*leaves, tree=tree, **params)
        return jax.tree.structure(self.results(*operands, **params)).unflatten(results)

    def _run_eagerly(self, *leaves: Array, **params: Any) -> Sequence[Array]:
        with jax.disable_jit(False):
            return _compiled(self.primitive, tuple(sorted(params.items())))(*leaves)

    def _abstract_eval(self, *avals: ShapedArray, tree: PyTreeDef, **params: Any) -> list:
        # Without their varying axes, one shard's results could silently stand for all.
        axis_type = avals[0].manual_axis_type
        if "route" in params:
            axes = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
            varying = params["route"].result_axes(axes, are_rows=params.get("into") == "rows")
            axis_type = axis_type.update(varying=varying)
        return [
            ShapedArray(
                result.shape,
                result.dtype,
                sharding=NamedSharding(avals[0].sharding.mesh, PartitionSpec()),
                manual_axis_type=axis_type,
                memory_space=getattr(result, "memory_space", jax.memory.Space.Device),
            )
            for result in jax.tree.leaves(self.results(*tree.unflatten(avals), **params))
        ]

    def _lower(
        self,
        platform: str | None,
        context: mlir.LoweringRuleContext,
        *values: Any,
        tree: PyTreeDef,
        **params: Any,
    ) -> Any:
        if route := params.pop("route", None):
            self.before_routing(context, tree.unflatten(context.avals_in), route, params)

            def routed(*leaves: Array) -> list[Array]:
                results = self.run_routed(route, *tree.unflatten(leaves), **params)
                return [
                    vary_along(result, aval.manual_axis_type.varying)  # type: ignore[attr-defined]
                    for result, aval in zip(
                        jax.tree.leaves(results), context.avals_out, strict=True
                    )
                ]

            return mlir.lower_fun(routed, multiple_results=True)(context, *values)

        if self.is_deferred and is_deferring(context):
            return lower_placeholder(
                context, values, self.name, lambda *x: {"operands": tree.unflatten(x), **params}
            )
        self.before_lowering(context, tree.unflatten(context.avals_in), params)
        if "policy" in params:
            params["policy"] = _possible_policy(context, params["policy"])
        if "policies" in params:
            params["policies"] = [_possible_policy(context, each) for each in params["policies"]]
        avals: list[Any] = [*context.avals_in, *context.avals_out]
        dtypes = [aval.dtype for aval in avals if jnp.issubdtype(aval.dtype, jnp.inexact)]
        asked: Any = params.pop("implementation")
        exporting = context.module_context.lowering_parameters.for_export
        asked = "xla" if exporting and self.exports_as_xla else asked
        kernels = _implementations.pick(asked, platform, dtypes, exporting)

        def flat(*leaves: Array) -> list[Array]:
            return jax.tree.leaves(self.run(kernels, *tree.unflatten(leaves), **params))

        context = context.replace(
            avals_in=[*map(_as_kernels_see, context.avals_in)],
            avals_out=[*map(_as_kernels_see, context.avals_out)],
        )
        return mlir.lower_fun(flat, multiple_results=True)(context, *values)

    def _flat_jvp(
        self, primals: Sequence, tangents: Sequence, *, tree: PyTreeDef, **params: Any
    ) -> tuple[list, list]:
        given = [None if type(tangent) is ad.Zero else tangent for tangent in tangents]
        results, result_tangents = self.jvp(
            tree.unflatten(primals), tree.unflatten(given), **params
        )
        leaves, structure = jax.tree.flatten(results)
        return leaves, [
            ad.Zero(jax.typeof(leaf).to_tangent_aval()) if tangent is None else tangent
            for leaf, tangent in zip(leaves, structure.flatten_up_to(result_tangents), strict=True)
        ]

    def _flat_transpose(
        self, cotangents: Sequence, *leaves: Any, tree: PyTreeDef, **params: Any
    ) -> list:
        if type(cotangents[0]) is ad.Zero:
            return [None] * len(leaves)
        cotangent = self.transpose(cotangents[0], tree.unflatten(leaves), **params)
        return [cotangent if ad.is_undefined_primal(leaf) else None for leaf in leaves]

    def _flat_batch(
        self, leaves: Sequence, axes: Sequence, *, tree: PyTreeDef, **params: Any
    ) -> tuple[list, list]:
        pairs = list(zip(leaves, axes, strict=True))
        size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
        moved = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
        batched = [axis is not None for axis in axes]
        if size == 0:
            one = [
                ShapeDtypeStruct(leaf.shape[has_axis:], leaf.dtype)
                for leaf, has_axis in zip(moved, batched, strict=True)
            ]
            shapes = self.results(*tree.unflatten(one), **params)
            results = jax.tree.map(lambda r: jnp.zeros((0, *r.shape), r.dtype), shapes)
        else:
            results = self.batch(size, tree.unflatten(moved), tree.unflatten(batched), **params)
        results = jax.tree.leaves(results)
        return results, [0] * len(results)


def _possible_policy(context: mlir.LoweringRuleContext, policy: IdPolicy) -> IdPolicy:
    if can_report(context, fails=policy.out_of_range == "error"):
        return policy
    return dataclasses.replace(policy, out_of_range="skip")


def _as_kernels_see(aval: Any) -> Any:
    """One shard's array at an address, whatever it varies along and whichever memory it is in."""
    return without_varying_axes(aval).update(memory_space=jax.memory.Space.Device)


@functools.lru_cache(maxsize=512)
def _compiled(primitive: Primitive, params: tuple) -> Callable:
    def call(*leaves: Array) -> Sequence[Array]:
        return primitive.bind(*leaves, **dict(params))

    call.__name__ = primitive.name
    return jax.jit(call)


def jvp_of(function: Callable, operands: tuple, tangents: tuple) -> tuple[Any, Any]:
    """`RowPrimitive.jvp` for an operation that `function` states in terms of others."""
    leaves, tree = jax.tree.flatten(operands)
    given = tree.flatten_up_to(tangents)
    moving = [i for i, tangent in enumerate(given) if tangent is not None]

    def of_moving(*values: Array) -> tuple[Any, Any]:
        replaced = dict(zip(moving, values, strict=True))
        results = function(*tree.unflatten(replaced.get(i, leaf) for i, leaf in enumerate(leaves)))
        floats = jax.tree.map(
            lambda a: a if jnp.issubdtype(a.dtype, jnp.inexact) else None, results
        )
        return floats, results

    _, result_tangents, results = jax.jvp(
        of_moving, [leaves[i] for i in moving], [given[i] for i in moving], has_aux=True
    )
    return results, result_tangents


def one_by_one(primitive: RowPrimitive, operands: tuple, batched: tuple, params: dict) -> Any:
    """For what cannot be stacked, such as shards, whose rows count through all the shards."""

    def one(taken: Any) -> Any:
        leaves, tree = jax.tree.flatten(operands)
        own = tree.flatten_up_to(taken)
        merged = [whole if part is None else part for whole, part in zip(leaves, own, strict=True)]
        return primitive(*tree.unflatten(merged), **params)

    return lax.map(one, jax.tree.map(lambda a, has: a if has else None, operands, batched))


def with_batch_axis(size: int, tree: Any, batched: Any) -> Any:
    """Repeats the arrays that are not `batched`."""
    return jax.tree.map(
        lambda array, has_axis: array if has_axis else lax.broadcast(array, (size,)), tree, batched
    )


def int32s(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, np.int32)
