"""Finds a table's arrays in a source, whose names may have any prefix."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from jembed._tables._owners import dotted, find_owners, find_tables
from jembed.storage.weights._stored_arrays import StoredArray

Arrays = Mapping[str, StoredArray]


def closest(name: str, others: Iterable[str], *, from_the_end: bool) -> list[str]:
    """Those of the dotted `others` that share the most parts with `name` at one of its ends."""

    def shared(other: str) -> int:
        ours, theirs = (each.split(".")[:: -1 if from_the_end else 1] for each in (name, other))
        pairs = zip(ours, theirs, strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    counts = {other: shared(other) for other in others}
    most = max(counts.values(), default=0)
    return [other for other, count in counts.items() if count == most]


def table_of(key: str) -> str:
    """What TorchRec calls the table whose array has this name."""
    return key.rpartition(".")[0].rpartition(".")[2]


def readable(arrays: Arrays, key: str) -> StoredArray:
    if key not in arrays:
        raise ValueError(f"the source has no {key!r}, but has {list_matrices(arrays)}.")
    if arrays[key].problem is not None:
        raise ValueError(f"cannot read {key!r}: {arrays[key].problem}.")
    return arrays[key]


def names_in_pytorch(model: Any) -> dict[str, str]:
    names = (owner.names_in_pytorch(path) for path, owner in find_owners(model))
    keys = {table: name for own in names for table, name in own.items()}
    for found in find_tables(model):  # A module of the user's own, with a `TableParam`.
        if found.owner is None and found.module_path != found.path:
            keys[dotted(found.path_of(None))] = dotted((*found.module_path, "weight"))
    return keys


def find_rows(keys: dict[str, str], arrays: Arrays) -> dict[str, str]:
    """Wrappers such as DistributedModelParallel add prefixes, and models nest differently."""
    found: dict[str, str] = {}
    for name, key in keys.items():
        endings = [key]
        for ours, theirs in itertools.permutations(("embedding_bags", "embeddings")):
            if f".{ours}." in f".{key}":
                table = f".{key}".rpartition(f".{ours}.")[2]
                endings += [f"{ours}.{table}", f"{theirs}.{table}"]
        attempts = [
            [own for own in (key, name) if own in arrays][:1],
            *([own for own in arrays if f".{own}".endswith(f".{end}")] for end in endings),
            list(arrays) if len(keys) == len(arrays) == 1 else [],
        ]
        matches = next((matches for matches in attempts if matches), [])
        if len(matches) != 1 or matches[0] in found.values():
            raise ValueError(
                f"table {name!r} should be called {key!r}, but the source has"
                f" {list_matrices({n: arrays[n] for n in matches or arrays})}. Say which to load,"
                f" as in names={{{name!r}: ...}}."
            )
        found[name] = matches[0]
    return found


def list_matrices(arrays: Arrays) -> str:
    names = [name for name, array in arrays.items() if len(array.shape) == 2] or list(arrays)
    tallest = sorted(names, key=lambda name: arrays[name].shape[:1], reverse=True)[:8]
    listed = [f"{name or 'an array'!r} {list(arrays[name].shape)}" for name in tallest]
    return ", ".join(listed or ["no array"]) + f" and {len(names) - 8:,} more" * (len(names) > 8)
