"""Reads the keys of TorchRec's virtual and collision-free tables."""

from typing import NamedTuple

import numpy as np

from jembed.storage.weights._names import Arrays, closest, readable, table_of

KEYS = "_id"
"""TorchRec has a virtual table's keys in `weight_id`, beside its rows in `weight`."""
_SORTED, _SORTED_ROWS = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping"
_HASHED = "_hash_zch_identities"


class RowKeys(NamedTuple):
    keys: np.ndarray
    """One for each row of the source."""
    is_taken: np.ndarray


def name_of_keys(arrays: Arrays, key: str) -> str | None:
    """That of the array which says whose rows the array `key` has, if there is one."""
    if key + KEYS in arrays:
        return key + KEYS
    holder, is_managed, _ = f".{key}".rpartition("._embedding_module.")
    modules = f"._managed_collision_modules.{table_of(key)}."
    endings = modules + _SORTED, modules + _HASHED
    found = [name for name in arrays if is_managed and f".{name}".endswith(endings)]
    found = closest(key, (n for n in found if f".{n}".startswith(holder)), from_the_end=False)
    return found[0] if found else None


def read_keys(arrays: Arrays, name: str) -> RowKeys:
    keys = _integers(arrays, name)
    if name.endswith(_HASHED):
        if arrays[name].dtype != np.int64:
            raise ValueError(f"{name!r} has only 32-bit hashes of its keys, so they are lost.")
        is_taken = keys != -1
    elif name.endswith(_SORTED):
        rows = _integers(arrays, name.removesuffix(_SORTED) + _SORTED_ROWS)
        if not np.array_equal(np.sort(rows), np.arange(keys.size)):
            raise ValueError(
                f"the keys in {name!r} do not have one row each, so they are only one rank's."
                " Collect those of all the ranks."
            )
        keys[rows] = keys.copy()
        is_taken = keys != np.iinfo(np.int64).max
    else:
        is_taken = np.ones(keys.size, bool)
    if np.unique(keys[is_taken]).size != np.count_nonzero(is_taken):
        raise ValueError(f"{name!r} has a key more than once.")
    return RowKeys(keys, is_taken)


def _integers(arrays: Arrays, name: str) -> np.ndarray:
    stored = readable(arrays, name)
    if stored.dtype is None or stored.dtype.kind not in "iu":
        raise ValueError(f"a virtual table needs integers in {name!r}, not {stored.dtype}.")
    return np.array(stored.whole(), np.int64).reshape(-1)
