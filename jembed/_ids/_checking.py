"""Checks a batch of ids on the host, as far as it is not traced."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jembed._core._inputs import HostOrDevice, as_any_integers, as_integers, check_fits, is_traced
from jembed._core._kernel_types import MAX_ROWS, NO_ROW, IdPolicy
from jembed._ids import _bad_ids
from jembed._ids._bags import Bags
from jembed._ids._parts import has_parts, unchecked_bags


def as_ids(ids: Any, policy: IdPolicy) -> tuple[HostOrDevice, IdPolicy]:
    """Signed ids, and the policy that goes with them."""
    ids = as_any_integers(ids, "ids")
    padding_id, limits = policy.padding_id, np.iinfo(ids.dtype)
    if padding_id is None:
        return as_integers(ids, "ids"), policy
    if not limits.min <= padding_id <= limits.max:
        return as_integers(ids, "ids"), dataclasses.replace(policy, padding_id=None)
    if limits.min < 0 or padding_id <= MAX_ROWS:
        return as_integers(ids, "ids"), policy
    # The largest unsigned number is a common padding, and has no signed twin.
    xp = jnp if is_traced(ids) else np
    padding = xp.asarray(ids) == np.array(padding_id, ids.dtype)
    signed = as_integers(xp.where(padding, np.zeros((), ids.dtype), ids), "ids")
    return xp.where(padding, NO_ROW, signed), dataclasses.replace(policy, padding_id=NO_ROW)


def check_if_concrete(ids: Any, offsets: Any, policy: IdPolicy) -> IdPolicy:
    """Raises for what can be seen to be wrong now. Returns the policy for the rest."""
    if isinstance(ids.size, int) and ids.size > MAX_ROWS:
        raise ValueError(f"there are {ids.size:,} ids; look up at most {MAX_ROWS:,} in one call.")
    if policy.out_of_range == "skip" or is_traced(offsets):
        return policy
    offsets = None if offsets is None else np.asarray(offsets)
    if is_traced(ids):
        if offsets is not None and isinstance(ids.size, int):
            _bad_ids.check_concrete_offsets(offsets, ids.size, policy)
        return policy
    _bad_ids.check_concrete(np.asarray(ids), offsets, policy)
    return dataclasses.replace(policy, out_of_range="skip")


def check_for_host(ids: Any, policy: IdPolicy) -> tuple[Any, IdPolicy]:
    """`check_batch`, but a sound int64 array stays as it is, since its copy would cost the most."""
    ids = ids if isinstance(ids, Bags) else as_any_integers(ids, "ids")
    if type(ids) is np.ndarray and ids.dtype == np.int64 and ids.size <= MAX_ROWS:
        if policy.out_of_range == "skip":
            check_fits(ids, "ids")
            return ids, policy
        if _bad_ids.find_fault(ids.reshape(-1), None, policy) is None:
            return ids, dataclasses.replace(policy, out_of_range="skip")
    return check_batch(ids, policy)


def check_batch(ids: Any, policy: IdPolicy) -> tuple[Any, IdPolicy]:
    """`as_ids` and `check_if_concrete`, for an array or for `Bags`, which may be in parts."""
    if not isinstance(ids, Bags):
        ids, policy = as_ids(ids, policy)
        return ids, check_if_concrete(ids, None, policy)
    signed, policy = as_ids(ids.ids, policy)
    if not has_parts(ids):
        bags = Bags(signed, ids.offsets, ids.weights)
        return bags, check_if_concrete(bags.ids, bags.offsets, policy)
    offsets = as_integers(ids.offsets, "offsets")
    if signed.ndim != 2 or signed.shape[0] != offsets.shape[0]:
        raise ValueError(
            f"these Bags have ids of the shape {signed.shape} and offsets of {offsets.shape}."
            " Make Bags in parts with jembed.sharding.shard_batch."
        )
    bags = unchecked_bags(signed, offsets, ids.weights)
    if is_traced(signed) or is_traced(offsets):
        return bags, policy
    for part in zip(np.asarray(signed), np.asarray(offsets), strict=True):
        check_if_concrete(*part, policy)
    return bags, dataclasses.replace(policy, out_of_range="skip")
