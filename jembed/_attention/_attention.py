"""`jagged_attention`: its checks, and the layout of its arrays."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jembed._attention._bias import Bias
from jembed._attention._blocks import Tiling, schedule_of
from jembed._attention._limit import Limit
from jembed._attention._passes import Inputs, Settings, attend
from jembed._core._arguments import check_choice
from jembed._core._inputs import common_dtype, is_traced
from jembed._core._kernel_types import OutOfRange
from jembed._core._varying import vary_alike
from jembed._ids._bags import Bags
from jembed._ids._parts import has_parts
from jembed._ids._ragged import offsets_of
from jembed._ids._slots import Slots
from jembed._ids._split_keys import SplitKeys
from jembed._ops._sequences import rows_of_places
from jembed.sharding._batches import batch_axes
from jembed.sharding._mapping import (
    on_mesh_of,
    open_mesh_of,
    per_shard,
    retyped,
    spec_of,
    typed_axes,
    without,
)


def jagged_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    bags: Bags | Slots | SplitKeys,
    *,
    max_length: int,
    causal: bool = True,
    activation: Literal["softmax", "silu"] = "softmax",
    scale: float | None = None,
    bias: Callable[[Array, Array], ArrayLike] | None = None,
    out_of_range: OutOfRange = "warn",
) -> Array:
    """Lets each id of a bag attend to the others of that bag, without padding the bags.

    The scores are `s = scale * q @ k.T + bias`. The result is `softmax(s) @ v`, or with "silu"
    HSTU's `(silu(s) / max_length) @ v`, over the keys that a query sees. The time follows the sum
    of the squared lengths, and the memory follows the capacity. It has a reverse derivative with
    respect to `q`, `k`, `v` and whatever `bias` uses, and no forward or second one.

    Args:
        q: The queries, of shape `[bags.capacity, heads, width]`.
        k: The keys, of the same shape.
        v: The values, of shape `[bags.capacity, heads, value width]`.
        bags: The `Bags`, `Slots` or `SplitKeys` that say where each sequence starts and ends. They
            may have been through `shard_batch`. Their ids and weights are not read.
        max_length: The most ids that a bag may have.
        causal: Whether a query sees only itself and the keys before it.
        activation: "softmax" or "silu".
        scale: The factor of the products. Defaults to `width ** -0.5`.
        bias: A function of the places of `n` queries, of shape `[n, 1]`, and of `m` keys, of shape
            `[1, m]`. A place is an index into `q`, so within a bag their difference is the
            distance. It returns floats of shape `[n, m]` or `[n, m, heads]`. It is called on
            blocks, so it also meets pairs that do not see each other, whose values are ignored.
        out_of_range: What to do about a bag that is too long, and about invalid offsets. If they
            are traced, "warn" and "skip" leave out the places past `max_length`, with and without
            a `BadIdWarning`, and "error" fails the call. Concrete ones raise a `ValueError`, unless
            this is "skip".

    Returns:
        Array of the shape of `v`, with zeros for the spare capacity. Products use the common dtype
        of `q`, `k` and `v`, and sums at least float32.

    Raises:
        ValueError: If an array or the bias has the wrong shape, `max_length` is not positive, or a
            concrete bag is too long.
        TypeError: If an array does not hold floats, or `bags` is an array.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> bags = jembed.Bags.from_lists([[5, 6], [7]], capacity=4)
        >>> v = jnp.array([1.0, 3.0, 8.0, 9.0]).reshape(4, 1, 1)
        >>> jembed.jagged_attention(0 * v, 0 * v, v, bags, max_length=2).ravel().tolist()
        [1.0, 2.0, 8.0, 0.0]
    """
    check_choice("activation", activation, ("softmax", "silu"))
    check_choice("out_of_range", out_of_range, get_args(OutOfRange))
    if not 0 < (max_length := operator.index(max_length)) < 2**31:
        raise ValueError(f"max_length is {max_length:,}, but must be from 1 to {2**31 - 1:,}.")
    arrays = _checked_arrays(bags, q=q, k=k, v=v)
    capacity, heads, width = arrays[0].shape
    if isinstance(scale, jax.core.Tracer):
        arrays[0], scale = arrays[0] * scale.astype(arrays[0].dtype), 1.0
    offsets = offsets_of(bags) if has_parts(bags) else offsets_of(bags)[None]
    room = capacity // offsets.shape[0]
    limit = Limit(room, max_length, out_of_range)
    if out_of_range != "skip" and not is_traced(offsets):
        for part in np.asarray(offsets):
            limit.report(part, fails=True)
        limit = dataclasses.replace(limit, out_of_range="skip")
    if 0 in (*arrays[0].shape, *arrays[2].shape, bags.num_bags):
        return jnp.zeros_like(arrays[2])

    tiling = Tiling.choose(room, heads, max_length)
    make_schedule = functools.partial(_schedule, limit=limit, causal=bool(causal), tiling=tiling)
    if (mesh := open_mesh_of(arrays, offsets)) is None:
        schedule = make_schedule(offsets)
    else:
        axes = batch_axes(mesh, [offsets])
        schedule = per_shard(make_schedule, mesh, (spec_of(axes),), spec_of(axes))(offsets)
        by_head = without(typed_axes(arrays[0])[1], axes)
        arrays = [retyped(array, mesh, spec_of(axes, by_head)) for array in arrays]
    arrays, schedule = vary_alike((arrays, schedule))
    traced, closed_over = (
        (None, []) if bias is None else Bias.of(bias, tiling, heads, schedule.first)
    )
    factor = width**-0.5 if scale is None else float(scale)
    settings = Settings(max_length, factor, activation == "softmax", traced)
    return _in_blocks(settings, arrays, schedule, closed_over)


def _checked_arrays(bags: Any, **given: Any) -> list[Array]:
    q, k, v = arrays = [rows_of_places(array, bags, name) for name, array in given.items()]
    if q.ndim != 3 or v.ndim != 3 or k.shape != q.shape or v.shape[1] != q.shape[1]:
        raise ValueError(
            f"q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}, but must be [capacity,"
            " heads, width], with the same heads, and one width for q and k."
        )
    if not all(jnp.issubdtype(array.dtype, jnp.floating) for array in arrays):
        raise TypeError(f"q, k and v must hold floats, not {q.dtype}, {k.dtype} and {v.dtype}.")
    return [array.astype(common_dtype(q.dtype, k.dtype, v.dtype)) for array in arrays]


@functools.partial(jax.jit, static_argnames=("limit", "causal", "tiling"))
def _schedule(offsets: Array, *, limit: Limit, causal: bool, tiling: Tiling) -> Any:
    def of_part(offsets: Array) -> Any:
        offsets = limit.screen(offsets)
        return schedule_of(offsets, limit.capacity, limit.max_length, causal, tiling)

    return jax.vmap(of_part)(offsets)


@functools.partial(jax.jit, static_argnums=0)
def _in_blocks(settings: Settings, arrays: list[Array], schedule: Any, closed_over: list) -> Array:
    with on_mesh_of(schedule.first):
        return _attend_in_parts(settings, arrays, schedule, closed_over)


def _attend_in_parts(
    settings: Settings, arrays: list[Array], schedule: Any, closed_over: list
) -> Array:
    parts, blocks, block = schedule.first.shape
    room = arrays[0].shape[0] // parts

    def blocked(array: Array) -> Array:
        array = array.reshape(parts, room, *array.shape[1:])
        array = jnp.pad(array, ((0, 0), (0, blocks * block - room), (0, 0), (0, 0)))
        return array.reshape(parts, blocks, block, *array.shape[2:])

    starts = jnp.zeros_like(schedule.first[:, 0, 0]) + jnp.arange(parts, dtype=np.int32) * room

    def for_each_part(array: Array) -> Array:
        """So the parts' gradients are summed once, at the end."""
        axes, sharding = typed_axes(starts)[0], jax.typeof(starts).sharding
        where = sharding.update(spec=spec_of(axes, *typed_axes(array))) if axes else None
        return jnp.broadcast_to(array, (parts, *array.shape), out_sharding=where)

    q, k, v = map(blocked, arrays)
    bounds = jnp.stack([starts, starts + (room - 1)], axis=1)
    out = attend(settings, Inputs(q, k, v, schedule, bounds, [*map(for_each_part, closed_over)]))
    return out.reshape(parts, blocks * block, *out.shape[3:])[:, :room].reshape(arrays[2].shape)
