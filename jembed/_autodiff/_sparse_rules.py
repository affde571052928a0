"""What can be done to a factored gradient without making it dense."""

import dataclasses
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jembed._autodiff._factored import Factored
from jembed._autodiff._sparse_eval import Evaluator, Rules, concerns_tables, is_factored, is_numbers
from jembed._autodiff._sparse_scan import cond, scan
from jembed._autodiff._sparse_shard_map import psum, shard_map
from jembed._core._kernel_types import sum_dtype
from jembed._core._memory_spaces import move_to
from jembed._kernels._implementations import xla_copies_to_write
from jembed.sharding._mapping import keeping, spec_of


def _zeros(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    """An unused table's gradient, or the start of a sum."""
    aval: Any = eqn.outvars[0].aval
    if is_factored(inputs[0]):
        return _reshape(evaluator, eqn, inputs)
    is_zero = isinstance(eqn.invars[0], Literal) and np.ndim(inputs[0]) == 0 and inputs[0] == 0
    if is_zero and not aval.weak_type and aval.shape in evaluator.table_shapes:
        return (
            [Factored.zeros(aval.shape, aval.dtype)]
            if jnp.issubdtype(aval.dtype, jnp.floating)
            else None
        )
    return None


def _add(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    aval: Any = eqn.outvars[0].aval
    if not any(map(is_factored, inputs)) or any(np.shape(value) != aval.shape for value in inputs):
        return None
    if all(map(is_factored, inputs)) and inputs[0].can_add(inputs[1]):
        return [inputs[0] + inputs[1]]
    reason = "the loss also uses the table without a lookup (in a penalty on all its rows, say)"
    if any(map(evaluator.is_product, inputs)):
        reason = ""  # Tied output weights cost as much as the table anyway, and are no accident.
    dense, sparse = sorted(inputs, key=is_factored)
    if not is_factored(dense) and _adds_in_place(sparse, aval):
        return [evaluator.added_to(move_to("device", dense), sparse, reason, aval)]
    # A pinned table's dense gradient is on the host too, where nothing can be added to it.
    return [lax.add(*(move_to("device", each) for each in evaluator.arrays(eqn, inputs, reason)))]


def _adds_in_place(value: Factored, aval: Any) -> bool:
    """Whether the terms name the rows of an array of this type, as its devices have them."""
    if not value.terms or value.shape != value.matrix_shape or xla_copies_to_write(value.dtype):
        return False
    spec, mesh = aval.sharding.spec, aval.sharding.mesh
    cuts = [axis for axis in mesh.explicit_axes if mesh.shape[axis] > 1]
    own = value.route.table_spec if value.route else spec_of()
    is_plain = value.layers == 1 and not (spec.reduced or spec.unreduced)
    return is_plain and keeping(spec, cuts) == keeping(own, cuts)


def _convert(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    dtype = eqn.params["new_dtype"]
    if not is_factored(inputs[0]) or not jnp.issubdtype(dtype, jnp.floating):
        return None
    inputs[0].require_whole()
    return [dataclasses.replace(inputs[0], dtype=dtype)]


def _scale(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    """A product with a scalar, or a quotient by one."""
    divides = eqn.primitive.name == "div"
    gradient, scalar = inputs if divides or is_factored(inputs[0]) else inputs[::-1]
    if not is_factored(gradient) or not gradient.terms or np.shape(scalar) != ():
        return None
    gradient.require_whole()
    entries = gradient.entries()
    wide = sum_dtype(entries.values.dtype)
    values, scalar = entries.values.astype(wide), jnp.asarray(scalar).astype(wide)
    scaled = entries._replace(values=values / scalar if divides else values * scalar)
    return [gradient.with_entries(scaled)]


def _reshape(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    """Also a sum over axes of size 1, which is the transpose of `table[:, None]`."""
    aval: Any = eqn.outvars[0].aval
    if (
        not is_factored(inputs[0])
        or not inputs[0].terms
        or (eqn.params.get("dimensions") and eqn.primitive.name == "reshape")
    ):
        return None
    if aval.ndim == 0 or aval.size != math.prod(inputs[0].shape):
        return None
    inputs[0].require_whole()
    return [dataclasses.replace(inputs[0], shape=aval.shape)]


def _into_layer(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    """The transpose of `tables[layer]`, which puts one layer's gradient among zeros."""
    if eqn.primitive.name == "pad":
        gradient, layer = inputs[0], eqn.params["padding_config"][0][0]
        among_zeros = isinstance(eqn.invars[1], Literal) and inputs[1] == 0 and layer >= 0
    else:
        gradient, layer = inputs[1:3]
        among_zeros = is_factored(inputs[0]) and not (inputs[0].terms or inputs[0].carries)
    count, *shape = cast(Any, eqn.outvars[0].aval).shape
    if not (among_zeros and is_factored(gradient) and gradient.terms and len(shape) > 1):
        return None
    if gradient.shape != (1, *shape):
        return None
    gradient.require_whole()
    entries = jax.tree.map(lambda array: array[None], gradient.entries())
    own = dataclasses.replace(gradient, shape=tuple(shape))
    return [own.stacked(entries, jnp.clip(layer, 0, count - 1).astype(np.int32), count)]


def _unchanged(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    return inputs if all(is_factored(each) and each.terms for each in inputs) else None


def _move(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    """JAX names the sharding in a pinned table's gradient, and vmap would shard its own axis so."""
    before, after = cast(Any, eqn.invars[0].aval), cast(Any, eqn.outvars[0].aval)
    is_plain_move = (
        before.memory_space != after.memory_space and before.sharding.spec == after.sharding.spec
    )
    if is_plain_move and len(inputs) == 1 and not is_factored(inputs[0]):
        return [jax.device_put(inputs[0], after.memory_space)]
    return _unchanged(evaluator, eqn, inputs)


def _call(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    if not concerns_tables(eqn, inputs):
        return None
    if eqn.params.get("differentiated") and eqn.params["prevent_cse"]:
        # Without remat's barrier XLA would keep the values that were to be recomputed.
        held = [i for i, value in enumerate(inputs) if is_numbers(value)]
        held = [i for i in held if inputs[i].shape not in evaluator.table_shapes]
        barred = dict(zip(held, lax.optimization_barrier([inputs[i] for i in held]), strict=True))
        inputs = [barred.get(i, value) for i, value in enumerate(inputs)]
    return evaluator.run(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)


RULES: Rules = {
    "broadcast_in_dim": _zeros,
    "add_any": _add,
    "add": _add,
    "convert_element_type": _convert,
    "mul": _scale,
    "div": _scale,
    "reshape": _reshape,
    "squeeze": _reshape,
    "reduce_sum": _reshape,
    "pad": _into_layer,
    "dynamic_update_slice": _into_layer,
    "copy": _unchanged,
    "device_put": _move,
    "name": _unchanged,
    "sharding_constraint": _unchanged,
    "reshard": _unchanged,
    "jit": _call,
    "closed_call": _call,
    "remat2": _call,
    "scan": scan,
    "cond": cond,
    "psum": psum,
    "psum_invariant": psum,
    "shard_map": shard_map,
}
