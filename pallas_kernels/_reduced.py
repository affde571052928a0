"""What a team knows of some of a bag's ids, and how two such parts are joined."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed.pallas_kernels.teams._team import NOWHERE, Scalar, Team

NO_ARGMAX = np.int32(-1)
_EXPONENT_BITS = np.int32(0x7F80_0000)
# The bits of the powers of two whose inverses are normal numbers too.
_LEAST_SCALE, _MOST_SCALE = np.int32(0x0080_0000), np.int32(0x7E80_0000)


class Reduced(NamedTuple):
    """Two tiles and four scalars, or arrays of them. What a lookup does not need is None."""

    values: Any
    """Sums, or maxima."""
    argmax: Any
    """The position of the first id that has each maximum."""
    count: Any
    """How many of the ids name a row."""
    first_bad: Any
    """The position of the first id to warn of, or NOWHERE."""
    weight: Any
    """The sum of the weights, or of their squares."""
    scale: Any
    """The bits of the power of two by which the weights were divided, so that squares fit."""


def array_types(like: Reduced, num_rows: int, width: int, dtype: np.dtype) -> Reduced:
    """Arrays with a row for each of the fields that are true in `like`."""
    shapes = [(num_rows, width)] * 2 + [(num_rows,)] * 4
    dtypes = [dtype, np.int32, np.int32, np.int32, np.float32, np.int32]
    return Reduced._make(
        jax.ShapeDtypeStruct(shape, dtype) if is_needed else None
        for is_needed, shape, dtype in zip(like, shapes, dtypes, strict=True)
    )


def empty(team: Team, like: Reduced) -> Reduced:
    """The reduction of no ids, with the fields that are true in `like`."""
    zero = np.float32(0)
    tiles = team.broadcast(zero), team.broadcast(NO_ARGMAX)
    fields = (*tiles, np.int32(0), NOWHERE, zero, _LEAST_SCALE)
    return Reduced._make(
        field if is_needed else None for field, is_needed in zip(fields, like, strict=True)
    )


def load(team: Team, refs: Reduced, row: Array, tile: Scalar, wanted: Array) -> Reduced:
    """A row that `store` wrote; or if it is not wanted, one that `join` passes over."""
    tiles = [None if ref is None else team.load(ref, row, tile, wanted) for ref in refs[:2]]
    scalars = [None if ref is None else team.read(ref, row, wanted) for ref in refs[2:]]
    part = Reduced(*tiles, *scalars)
    if part.argmax is not None:
        part = part._replace(argmax=jnp.where(wanted, part.argmax, NO_ARGMAX))
    if part.first_bad is not None:
        part = part._replace(first_bad=jnp.where(wanted, part.first_bad, NOWHERE))
    return part


def store(team: Team, refs: Reduced, row: Array, tile: Scalar, reduced: Reduced) -> None:
    for ref, values in zip(refs[:2], reduced[:2], strict=True):
        if ref is not None:
            team.store(ref, row, tile, values)
    for ref, value in zip(refs[2:], reduced[2:], strict=True):
        if ref is not None:
            team.write(ref, row, value, tile == 0)


def with_id(total: Reduced, position: Array, is_present: Array, is_bad: Array) -> Reduced:
    """Counts one more id."""
    total = total._replace(count=jnp.where(is_present, total.count + 1, total.count))
    if total.first_bad is None:
        return total
    first_bad = jnp.where(is_bad, jnp.minimum(total.first_bad, position), total.first_bad)
    return total._replace(first_bad=first_bad)


def with_values(total: Reduced, values: Array, argmax: Any) -> Reduced:
    """Adds later values, or keeps the larger ones."""
    if total.argmax is None:
        return total._replace(values=total.values + values)
    # A NaN beats every number, and nothing beats a NaN.
    larger = ~(values <= total.values) & (total.values == total.values)
    wins = (argmax != NO_ARGMAX) & (larger | (total.argmax == NO_ARGMAX))
    return total._replace(
        values=jnp.where(wins, values, total.values),
        argmax=jnp.where(wins, argmax, total.argmax),
    )


def join(earlier: Reduced, later: Reduced, squared: bool) -> Reduced:
    """The reduction of the ids of both. `squared` says what the weights are sums of."""
    if earlier.scale is not None:
        scale = jnp.maximum(earlier.scale, later.scale)
        earlier, later = (_rescaled(part, scale, squared) for part in (earlier, later))
        earlier = earlier._replace(weight=earlier.weight + later.weight)
    if earlier.first_bad is not None:
        earlier = earlier._replace(first_bad=jnp.minimum(earlier.first_bad, later.first_bad))
    earlier = earlier._replace(count=earlier.count + later.count)
    return with_values(earlier, later.values, later.argmax)


def _rescaled(part: Reduced, scale: Array, squared: bool) -> Reduced:
    factor = lax.bitcast_convert_type(part.scale, np.float32) * inverse(scale)
    weight = part.weight * factor * factor if squared else part.weight * factor
    return part._replace(values=part.values * factor, weight=weight, scale=scale)


def exponent_bits(weight: Array) -> Array:
    return lax.bitcast_convert_type(weight, np.int32) & _EXPONENT_BITS


def scale_for(largest_exponent_bits: Array) -> Array:
    return jnp.clip(largest_exponent_bits, _LEAST_SCALE, _MOST_SCALE)


def inverse(scale: Array) -> Array:
    """Exactly, as a float32."""
    return lax.bitcast_convert_type(_LEAST_SCALE + _MOST_SCALE - scale, np.float32)
