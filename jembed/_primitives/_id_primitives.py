"""The primitives that work on ids alone, and so have no derivatives."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct

from jembed._core._entries import joined_types
from jembed._core._kernel_types import Buckets, IdPolicy
from jembed._core._varying import varying_axes
from jembed._kernels import _xla_kernels
from jembed._primitives._row_primitive import RowPrimitive, int32s


class _Join(RowPrimitive):
    """(ids, offsets) -> (rows, offsets), as Kernels.join."""

    exports_as_xla = is_deferred = True

    def results(self, *operands: Any, **params: Any) -> Any:
        return joined_types(*operands)


class _Sort(RowPrimitive):
    """(keys,) -> (ascending, order), as Kernels.sort."""

    is_deferred = True

    def results(self, *operands: Any, **params: Any) -> Any:
        (keys,) = operands
        return ShapeDtypeStruct(keys.shape, keys.dtype), int32s(*keys.shape)

    def batch(self, size: int, operands: tuple, batched: tuple, **params: Any) -> Any:
        return jax.vmap(_xla_kernels.sort)(*operands)


class _Deal(RowPrimitive):
    """(rows,) -> Buckets, as Kernels.deal."""

    exports_as_xla = True

    def results(self, *operands: Any, **params: Any) -> Any:
        count, num_owners = operands[0].shape[0], params["num_owners"]
        num_slots = num_owners * params["bucket_size"]
        return Buckets._make(map(int32s, (num_slots, num_owners, count, count, num_slots + 1)))


def join_features(
    ids: Sequence[Any],
    offsets: Sequence[Any],
    policies: Sequence[IdPolicy],
    first_rows: Sequence[int],
    implementation: Any,
) -> tuple[Array, Array]:
    """Inside a shard_map, an error stops all the devices."""
    params: Any = {"policies": tuple(policies), "first_rows": tuple(first_rows)}
    varies = any(map(varying_axes, jax.tree.leaves((ids, offsets))))
    if varies and any(policy.out_of_range == "error" for policy in policies):
        return _xla_kernels.join(ids, offsets, **params)
    return _join(list(ids), list(offsets), implementation=implementation, **params)


_join = _Join("join")
sort = _Sort("sort")
deal = _Deal("deal")
