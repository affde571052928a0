"""Joins a batch's features into a few `Bags` of stack rows."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._core._host_reports import Letter, report_if
from jembed._core._inputs import is_traced, namespace
from jembed._core._kernel_types import MAX_ROWS, NO_ROW, IdPolicy
from jembed._core._sizes import rounded_up
from jembed._ids import _bad_ids
from jembed._ids._bags import Bags
from jembed._ids._checking import check_batch
from jembed._ids._packed import Group, PackedFeatures
from jembed._ids._parts import has_parts
from jembed._ops import _lookups
from jembed._tables._layout import Feature, Layout, check_known


class _Input(NamedTuple):
    """One feature's flat ids. Without offsets, its bags are all as long."""

    ids: Any
    offsets: Any
    weights: Any
    shape: tuple[int, ...]
    policy: IdPolicy
    feature: Feature
    is_on_host: bool = False
    """Then the ids are still the table's own, and become rows as they are copied."""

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


def pack(layout: Layout, features: Mapping[str, Any], round_capacity: bool) -> PackedFeatures:
    for name, value in features.items() if isinstance(features, Mapping) else ():
        if has_parts(value) and not is_traced(value.offsets):
            raise ValueError(
                f"feature {name!r} has been through shard_batch already. Call pack first, and give"
                " its result to shard_batch."
            )
    return pack_checked(layout, *check_features(layout, features), round_capacity)


def check_features(
    layout: Layout, features: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, IdPolicy]]:
    """Raises for what is plainly wrong. Returns the ids, and the policies for the rest."""
    if not isinstance(features, Mapping):
        raise TypeError(f"features is a {type(features).__name__}, but must map names to ids.")
    checked, policies = {}, {}
    for name, value in features.items():
        check_known("feature", name, layout.features, "the batch")
        policy = layout.features[name].table.policy
        if policy.table_name != f"table {name!r}":
            table_name = f"{policy.table_name} (feature {name!r})"
            policy = dataclasses.replace(policy, table_name=table_name)
        try:
            checked[name], policies[name] = check_batch(value, policy)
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
        name: _read(features[name], policies[name], feature)
        for name, feature in layout.features.items()
        if name in features
    }
    screened = dict(zip(inputs, _screen(list(inputs.values())), strict=True))

    members: dict[tuple, list[str]] = {}
    for name, given in inputs.items():
        table, mode = given.feature
        kind = table.stack, mode or "sum", table.result_dtype, table.home
        members.setdefault(kind, []).append(name)
    return PackedFeatures(
        tuple(_join([screened[n] for n in names], round_capacity) for names in members.values()),
        tuple(
            Group._make((*kind, tuple((name, inputs[name].shape) for name in names)))
            for kind, names in members.items()
        ),
        layout,
        tuple(
            n for n, given in inputs.items() if not given.feature.mode and given.offsets is not None
        ),
    )


def _read(value: Any, policy: IdPolicy, feature: Feature) -> _Input:
    if has_parts(value):
        value, policy = _lookups.checked_whole(value, policy, None)
    if isinstance(value, Bags):
        size = value.capacity if feature.mode is None else value.num_bags
        return _Input(value.ids, value.offsets, value.weights, (size,), policy, feature)
    shape = value.shape if feature.mode is None or value.ndim < 2 else value.shape[:-1]
    return _Input(value.reshape(-1), None, None, shape, policy, feature)


def _screen(inputs: Sequence[_Input]) -> list[_Input]:
    """The same features with safe offsets, and traced ids that are rows of a stack or NO_ROW.

    All of a stack's rows are valid for the kernels, so each table's own range is enforced here.
    """
    screened, faults, reported = [], [], []
    for given in inputs:
        xp = namespace(given.ids, given.offsets)
        offsets = None if given.offsets is None else xp.asarray(given.offsets)
        ids, first_row = xp.asarray(given.ids), given.feature.table.window.first_row
        if xp is np:
            if offsets is not None and not given.was_checked:
                offsets = _bad_ids.sanitize_offsets(offsets, ids.size, np)
            offsets = None if offsets is None else offsets.astype(np.int32, copy=False)
            screened.append(given._replace(ids=ids, offsets=offsets, is_on_host=True))
            continue
        rows, offsets, faulty = _bad_ids.mask_invalid_ids(xp, ids, offsets, given.policy)
        rows = xp.where(rows == NO_ROW, rows, rows + first_row)
        if given.policy.out_of_range != "skip":
            faults.append(faulty)
            reported.append(given)
        screened.append(given._replace(ids=rows, offsets=offsets))
    if not reported:
        return screened

    policies = [given.policy for given in reported]

    def report(arrays: list) -> None:
        for policy, (ids, offsets) in zip(policies, arrays, strict=True):
            _bad_ids.report_first_fault(policy, ids, offsets)

    def letters(arrays: list) -> list[Letter]:
        each = zip(policies, arrays, strict=True)
        return [letter for policy, own in each for letter in _bad_ids.fault_letters(policy, *own)]

    zero = report_if(
        functools.reduce(jnp.logical_or, faults),
        report,
        [(given.ids, given.offsets) for given in reported],
        fails=any(policy.out_of_range == "error" for policy in policies),
        letters=letters,
    )
    return [s._replace(ids=s.ids + zero) if is_traced(s.ids) else s for s in screened]


def _join(inputs: Sequence[_Input], round_capacity: bool) -> Bags:
    """A feature's spare ids are NO_ROW by now, so they can be part of its last bag."""
    sizes, starts, size = [], [], 0
    for given in inputs:
        num_bags, used = math.prod(given.shape), given.ids.size
        if given.offsets is None or given.feature.mode is None:
            starts.append(_multiples(num_bags, used // max(num_bags, 1), size))
        else:
            starts.append(given.offsets[:-1] + _maker_of(size).asarray(size, np.int32))
            if round_capacity and not is_traced(given.offsets):
                used = int(given.offsets[-1])
        sizes.append(used)
        size += used
        if isinstance(size, int) and size > MAX_ROWS:
            raise ValueError(f"the features have over {MAX_ROWS:,} ids. Use a smaller batch.")

    weights = None
    if dtypes := [given.weights.dtype for given in inputs if given.weights is not None]:
        dtype = np.float64 if np.dtype(np.float64) in dtypes else np.float32
        weights = _concatenate([
            _maker_of(used).ones(used, dtype) if given.weights is None
            else given.weights[:used].astype(dtype, copy=False)
            for given, used in zip(inputs, sizes, strict=True)
        ])  # fmt: skip
    offsets = _concatenate([*starts, _maker_of(size).full(1, size, np.int32)])
    bags = Bags(_joined_rows(inputs, sizes), offsets, weights)
    return bags.with_capacity(rounded_up(size)) if round_capacity else bags


def _joined_rows(inputs: Sequence[_Input], sizes: Sequence[int]) -> Any:
    if not all(given.is_on_host for given in inputs):
        return jnp.concatenate([
            given.write_rows(np.empty(size, np.int32)) if given.is_on_host else given.ids[:size]
            for given, size in zip(inputs, sizes, strict=True)
        ])  # fmt: skip
    rows = np.empty(sum(sizes), np.int32)
    for given, size, end in zip(inputs, sizes, itertools.accumulate(sizes), strict=True):
        given.write_rows(rows[end - size : end])
    return rows


def _multiples(count: Any, step: Any, first: Any) -> Any:
    if all(isinstance(each, int) for each in (count, step, first)) and step:
        return np.arange(first, first + count * step, step, dtype=np.int32)
    return _maker_of(count).arange(count, dtype=np.int32) * step + _maker_of(first).asarray(
        first, np.int32
    )


def _maker_of(size: Any) -> Any:
    """NumPy, unless `size` is a symbol of an export."""
    return jnp if jax.export.is_symbolic_dim(size) else np


def _concatenate(arrays: Sequence[Any]) -> Array:
    return namespace(*arrays).concatenate(arrays)
