"""Traces a function of a model whose arrays are all arguments, for tables of any number of keys."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jembed._core._deferred import deferring_to
from jembed._core._values import physical, value_of
from jembed._serving import _examples, _linking
from jembed._serving._freezing import unfilled_copy
from jembed._serving._operations import PLACEHOLDER, placeholder
from jembed._serving._versions import is_random_key
from jembed._tables._key_index import unfilled_index
from jembed._tables._owners import FoundTables, find_owners, find_tables
from jembed.storage._inventory import take_inventory


def skeleton_of(model: Any, dtype: Any) -> Any:
    """What `for_serving` would give, with the tables' own policies, and without their rows."""
    skeleton = unfilled_copy(model, dtype)
    owners = find_owners(model)
    own = {(path, p.table_name): p.out_of_range for path, owner in owners for p in owner.policies}
    for path, owner in find_owners(skeleton):
        policies = [
            dataclasses.replace(policy, out_of_range=own[path, policy.table_name])
            for policy in owner.policies
        ]
        owner.describe(policies, owner.placement)
    return skeleton


def _without_values(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def stacks_in(model: Any) -> list[FoundTables]:
    return [found for found in find_tables(model) if found.variable.get_raw_value().ndim >= 2]


def is_keyed(found: FoundTables) -> bool:
    return found.owner is not None and found.owner.key_index is not None


class Traced(NamedTuple):
    function: Any
    """Under `jit`, of flat arrays: each stack's, the dense ones, and the inputs."""
    arguments: list[jax.ShapeDtypeStruct]
    stacks: list[list[jax.ShapeDtypeStruct]]
    inputs: tuple
    results: Any
    jaxpr: Any

    def module_for(self, platform: str) -> bytes:
        allowed = [jax.export.DisabledSafetyCheck.custom_call(PLACEHOLDER)]
        exporter = jax.export.export(self.function, platforms=[platform], disabled_checks=allowed)
        with deferring_to(placeholder):
            return _linking.portable(exporter(*self.arguments))


def trace(function: Callable, skeleton: Any, example: tuple) -> Traced:
    scope = _examples.scope_of(example)
    apart, joined = (
        _examples.with_symbols(example, scope, joins_capacities=each) for each in (False, True)
    )
    try:
        return _trace(function, skeleton, apart, scope)
    except Exception as error:
        # Features that the function adds place by place must have one capacity.
        with contextlib.suppress(Exception):
            return _trace(function, skeleton, joined, scope)
        error.add_note(
            "jembed.export lets the first axis of each example vary, and each virtual table's"
            " number of rows. To fix an input's shape, or to choose its symbols, give it as a"
            " jax.ShapeDtypeStruct."
        )
        raise


def _trace(function: Callable, skeleton: Any, inputs: tuple, scope: Any) -> Traced:
    stacks = [_types_of(found, n, scope) for n, found in enumerate(stacks_in(skeleton))]
    dense = [_type_of(leaf.get()) for leaf in take_inventory(skeleton).arrays.values()]
    leaves, tree = jax.tree.flatten(inputs)
    arguments, results = [*(each for own in stacks for each in own), *dense, *leaves], []

    def flat(*arrays: Any) -> list:
        model = _filled(skeleton, rest := iter(arrays))
        result = jax.tree.map(jnp.asarray, function(model, *tree.unflatten(rest)))
        results.append(jax.tree.map(_without_values, result))
        return jax.tree.leaves(result)

    jitted = jax.jit(flat, keep_unused=True)
    with deferring_to(placeholder):
        jaxpr = jitted.trace(*arguments).jaxpr.jaxpr
    return Traced(jitted, arguments, stacks, inputs, results[0], jaxpr)


def _types_of(found: FoundTables, number: int, scope: Any) -> list[jax.ShapeDtypeStruct]:
    rows = _without_values(physical(found.variable.get_raw_value()))
    if not is_keyed(found):
        return [rows]
    size: Any = jax.export.symbolic_shape(f"rows_of_stack_{number}", scope=scope)[0]
    return [rows.update(shape=(size, rows.shape[1])), *unfilled_index(size)]


def _type_of(value: Any) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(jax.random.key_data(value) if is_random_key(value) else value)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


def _filled(skeleton: Any, arrays: Iterator[Any]) -> Any:
    model = nnx.clone(skeleton)
    leaves: Sequence[Any] = [*take_inventory(model).arrays.values()]
    for found in stacks_in(model):
        variable = found.variable
        variable.set_raw_value(value_of(variable.get_raw_value()).with_physical(next(arrays)))
        if found.owner is not None and found.owner.key_index is not None:
            found.owner.key_index.set_raw_value((next(arrays), next(arrays)))
    for leaf in leaves:
        old, new = leaf.get(), next(arrays)
        leaf.set(jax.random.wrap_key_data(new, dtype=old.dtype) if is_random_key(old) else new)
    return model
