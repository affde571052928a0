"""Joins a batch's features into a few `Bags` of stack rows."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._core._inputs import is_traced, namespace
from jembed._core._kernel_types import MAX_ROWS, NO_ROW, IdPolicy
from jembed._core._sizes import rounded_up
from jembed._ids import _bad_ids
from jembed._ids._bags import Bags
from jembed._ids._checking import check_batch, check_for_host
from jembed._ids._packed import Form, Group, PackedFeatures
from jembed._ids._parts import has_parts, unchecked_bags
from jembed._ops._pooling import without_parts
from jembed._primitives._id_primitives import join_features
from jembed._tables._layout import Feature, Layout, check_known
from jembed._tables._placement import Placement, implementation_for


class _Input(NamedTuple):
    """One feature's flat ids. Without offsets, its bags are all as long."""

    ids: Any
    offsets: Any
    weights: Any
    shape: tuple[int, ...]
    policy: IdPolicy
    feature: Feature
    form: Form

    @property
    def is_on_host(self) -> bool:
        return not is_traced(self.ids) and not is_traced(self.offsets)

    @property
    def has_even_bags(self) -> bool:
        return self.offsets is None or self.feature.mode is None

    def write_rows(self, out: np.ndarray) -> np.ndarray:
        table = self.feature.table
        used = out.size if self.offsets is None else int(self.offsets[-1])
        _bad_ids.write_rows(
            self.ids[:used], self.policy, table.window.first_row, out[:used], self.was_checked
        )
        out[used:] = NO_ROW
        return out

    @property
    def was_checked(self) -> bool:
        """On the host, `check_features` has raised for whatever was to be reported."""
        return self.feature.table.policy.out_of_range != "skip"


def pack(
    layout: Layout,
    features: Mapping[str, Any],
    round_capacity: bool,
    apart: Mapping[str, Any] | None = None,
) -> PackedFeatures:
    """Joins the `features` that the joined arrays can give back whole. The others stay apart."""
    checked, policies = check_features(layout, features, check_for_host)
    apart, joined = dict(apart or {}), {}
    for name, value in {**features, **apart}.items():
        if has_parts(value) and not is_traced(value.offsets):
            raise ValueError(
                f"feature {name!r} has been through shard_batch already. Call pack first, and give"
                " its result to shard_batch."
            )
    for name, value in checked.items():
        is_sequence = isinstance(value, Bags) and not layout.features[name].mode
        is_on_host = not any(map(is_traced, jax.tree.leaves(value)))
        if is_sequence or not is_on_host or getattr(features[name], "payload", None):
            apart[name] = features[name]
        else:
            joined[name] = value
    packed = pack_checked(layout, joined, policies, round_capacity)
    return dataclasses.replace(packed, apart=apart or None)


def check_names(layout: Layout, features: Any) -> None:
    if not isinstance(features, Mapping):
        raise TypeError(f"features is a {type(features).__name__}, but must map names to ids.")
    for name in features:
        check_known("feature", name, layout.features, "the batch")


def check_features(
    layout: Layout, features: Mapping[str, Any], check: Callable = check_batch
) -> tuple[dict[str, Any], dict[str, IdPolicy]]:
    """Raises for what is plainly wrong. Returns the ids, and the policies for the rest."""
    check_names(layout, features)
    checked, policies = {}, {}
    for name, value in features.items():
        policy = layout.features[name].table.policy
        if policy.table_name != f"table {name!r}":
            table_name = f"{policy.table_name} (feature {name!r})"
            policy = dataclasses.replace(policy, table_name=table_name)
        try:
            checked[name], policies[name] = check(value, policy)
        except (TypeError, ValueError) as error:
            if policy.table_name in str(error):
                raise
            raise type(error)(f"in feature {name!r}, {error}") from None
    return checked, policies


def pack_checked(
    layout: Layout,
    features: Mapping[str, Any],
    policies: Mapping[str, IdPolicy],
    round_capacity: bool = False,
) -> PackedFeatures:
    # jit sorts a dict's keys, so the order has to be the collection's own.
    inputs = {
        name: _read(features[name], policies[name], feature, round_capacity)
        for name, feature in layout.features.items()
        if name in features
    }
    members: dict[tuple, list[str]] = {}
    for name, given in inputs.items():
        table, mode = given.feature
        kind = table.stack, mode or "sum", table.result_dtype, table.home
        members.setdefault(kind, []).append(name)

    def group(kind: tuple, names: list[str]) -> Group:
        shapes = tuple((name, inputs[name].shape) for name in names)
        return Group._make((*kind, shapes, tuple(inputs[name].form for name in names)))

    return PackedFeatures(
        tuple(
            _join([inputs[n] for n in names], round_capacity, layout.stacks[kind[0]].placement)
            for kind, names in members.items()
        ),
        tuple(group(kind, names) for kind, names in members.items()),
        layout,
    )


def _read(value: Any, policy: IdPolicy, feature: Feature, round_capacity: bool) -> _Input:
    value, policy = without_parts(value, policy, None)
    if isinstance(value, Bags):
        size = value.capacity if feature.mode is None else value.num_bags
        form = Form(None, None if round_capacity else value.capacity, value.weights is not None)
        return _Input(value.ids, value.offsets, value.weights, (size,), policy, feature, form)
    shape = value.shape if feature.mode is None or value.ndim < 2 else value.shape[:-1]
    may_vary = round_capacity and feature.mode and value.ndim == 2
    form = Form(None if may_vary else value.shape)
    return _Input(value.reshape(-1), None, None, shape, policy, feature, form)


def _on_host(given: _Input) -> _Input:
    """In NumPy, with safe offsets."""
    ids, offsets = np.asarray(given.ids), given.offsets
    if offsets is not None:
        offsets = np.asarray(offsets)
        if not given.was_checked:
            offsets = _bad_ids.sanitize_offsets(offsets, ids.size, np)
        offsets = offsets.astype(np.int32, copy=False)
    return given._replace(ids=ids, offsets=offsets)


def _join(inputs: Sequence[_Input], round_capacity: bool, placement: Placement | None) -> Bags:
    """All of a stack's rows are valid for the kernels, so each table's own range is enforced here.

    On the host, all the spare places go to the end. Under `jit`, a feature's own become NO_ROW, so
    they can be part of its last bag.
    """
    inputs = [_on_host(given) if given.is_on_host else given for given in inputs]
    is_on_host = all(given.is_on_host for given in inputs)
    sizes = [
        int(given.offsets[-1]) if is_on_host and not given.has_even_bags else given.ids.size
        for given in inputs
    ]
    capacity = rounded_up(sum(sizes)) if round_capacity else sum(own.ids.size for own in inputs)
    if isinstance(capacity, int) and capacity > MAX_ROWS:
        raise ValueError(f"the features have over {MAX_ROWS:,} ids. Use a smaller batch.")
    if is_on_host:
        rows, offsets = _join_on_host(inputs, sizes, capacity)
    else:
        rows, offsets = join_features(
            [
                given.ids.reshape(_bag_shape(given) if given.has_even_bags else -1)
                for given in inputs
            ],
            [given.offsets for given in inputs],
            [given.policy for given in inputs],
            [given.feature.table.window.first_row for given in inputs],
            implementation_for(placement),
        )

    weights = None
    if dtypes := [given.weights.dtype for given in inputs if given.weights is not None]:
        dtype = np.float64 if np.dtype(np.float64) in dtypes else np.float32
        pieces = [
            _maker_of(used).ones(used, dtype) if given.weights is None
            else given.weights[:used].astype(dtype, copy=False)
            for given, used in zip(inputs, sizes, strict=True)
        ]  # fmt: skip
        spare = [np.zeros(capacity - sum(sizes), dtype)] if is_on_host else []
        weights = _concatenate(pieces + spare)
    return unchecked_bags(rows, offsets, weights)


def _bag_shape(given: _Input) -> tuple[int, int]:
    num_bags = math.prod(given.shape)
    return num_bags, given.ids.size // jax.core.max_dim(num_bags, 1)


def _join_on_host(inputs: Sequence[_Input], sizes: Sequence[int], capacity: int) -> tuple[Any, Any]:
    rows, starts, first = np.empty(capacity, np.int32), [], 0
    rows[sum(sizes) :] = NO_ROW
    for given, size in zip(inputs, sizes, strict=True):
        given.write_rows(rows[first : first + size])
        if given.has_even_bags:
            count, step = _bag_shape(given)
            starts.append(np.arange(count, dtype=np.int32) * step + first)
        else:
            starts.append(given.offsets[:-1] + np.int32(first))
        first += size
    return rows, np.concatenate([*starts, [first]], dtype=np.int32)


def _maker_of(size: Any) -> Any:
    """NumPy, unless `size` is a symbol of an export."""
    return jnp if jax.export.is_symbolic_dim(size) else np


def _concatenate(arrays: Sequence[Any]) -> Array:
    return namespace(*arrays).concatenate(arrays)
