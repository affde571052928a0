"""Finds the `Keys` of a batch and their tables, and later puts `Slots` in their place."""

import collections
from collections.abc import Container, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jembed._core._arguments import names_along
from jembed._core._inputs import as_integers
from jembed._core._kernel_types import NO_ROW
from jembed._ids._keys import Keys, checked_keys
from jembed._ids._slots import Lease, Slots
from jembed._ids._split_keys import laid_out_as
from jembed._tables._owners import find_owners, owners_in
from jembed._tables._table_param import offloaded_of
from jembed.offload._key_index import ABSENT, distinct, take
from jembed.offload._padding import padded
from jembed.offload._peers import Peers
from jembed.offload._table import OffloadedTable


class TableNames:
    """The names by which `Keys` can refer to a model's tables. None stands for a resident one."""

    def __init__(self, model: Any) -> None:
        self._named: dict[str, set] = collections.defaultdict(set)
        self._all: set[OffloadedTable | None] = set()
        for path, owner in find_owners(model):
            self._all.add(table := offloaded_of(owner.variable))
            for name in owner.input_names(path):
                self._named[name].add(table)

    def find(self, given: Any, path: tuple[str, ...]) -> OffloadedTable | None:
        """The table for `Keys` with this `table=`, at this path in a batch."""
        where = f"the Keys at {'.'.join(('batch', *path))}"
        if len(owners := owners_in(given)) == 1:
            if (table := offloaded_of(owners[0].variable)) not in self._all:
                raise ValueError(f"{where} are for a table that is not part of the model.")
            return table
        names = names_along(path) if given is None else [given]
        offloaded = self._all - {None}
        tables = next((self._named[name] for name in names if name in self._named), None)
        if tables is None and given is None:
            tables = offloaded or {None}
        if tables is None or len(tables) > 1:
            known = sorted(name for name, own in self._named.items() if len(own) == 1)
            raise KeyError(
                f"{where} name {'no' if given is None else repr(given) + ', which is no'} single"
                f" table or feature of the model. Name them in the batch, or with table=, after one"
                f" of: {', '.join(map(repr, known[:30]))}."
            )
        return next(iter(tables))


class Batch:
    """One that has been read, and waits for its turn.

    Attributes:
        state: the loader's, after this batch.
    """

    def __init__(self, tree: Any, state: Any, names: TableNames, trained: Container) -> None:
        named, self._structure = jax.tree.flatten_with_path(tree, lambda x: isinstance(x, Keys))
        self.state, self._leaves = state, [leaf for _, leaf in named]
        self._places: dict[OffloadedTable, list[int]] = {}
        for place, (path, leaf) in enumerate(named):
            if isinstance(leaf, Keys):
                self._leaves[place] = keys = checked_keys(leaf)
                parts = tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
                if (table := names.find(keys.table, parts)) is None:
                    # So one input pipeline serves a table wherever it is placed.
                    self._leaves[place] = laid_out_as(keys, as_integers(keys.keys, "ids"))
                else:
                    self._places.setdefault(table, []).append(place)
        self.requests: dict[OffloadedTable, Request] = {}
        for table, places in self._places.items():
            features = [self._leaves[place] for place in places]
            may_probe = table.options.index == "device" and not table.is_whole
            kind = DeviceRequest if may_probe and any(f.keys.size for f in features) else Request
            self.requests[table] = kind(table, features, table in trained)

    def read_ahead(self, waits_for_probes: bool) -> None:
        for request in self.requests.values():
            if request.demand is None and (waits_for_probes or type(request) is Request):
                request.read_ahead()

    def with_slots(self, answers: Mapping[OffloadedTable, list[Slots]]) -> Any:
        for table, own in answers.items():
            for place, answer in zip(self._places[table], own, strict=True):
                self._leaves[place] = answer
        return self._structure.unflatten(self._leaves)


class Request:
    """What a batch has for one table.

    Its `keys` are distinct, and occur `counts` times: after `read_ahead`, in all processes.

    A table that is held whole is trained on the keys as they come, and then there are no `counts`.
    """

    demand: Any = None
    """Set by `read_ahead`."""

    def __init__(self, table: OffloadedTable, features: Sequence[Keys], trains: bool) -> None:
        self._table, self._features, self._trains = table, [], trains
        usable = []
        for feature in features:
            keys, offsets = feature.keys, feature.offsets
            mask = table.usable(keys, offsets, table.padding_id)
            used = slice(keys.size if offsets is None else int(offsets[-1]))
            places = used if mask is None or mask.all() else np.flatnonzero(mask)
            usable.append(keys.reshape(-1)[places])
            self._features.append((feature, places, usable[-1].size))
        self.keys = usable[0] if len(usable) == 1 else np.concatenate(usable)
        self.counts: Any = None
        if trains and table.is_whole:
            # The source may use its array again for the next batch.
            self.keys = self.keys.astype(np.int32)
        else:
            self.keys, self.counts, self._numbers = distinct(self.keys)

    def read_ahead(self) -> None:
        """It is a collective."""
        with self._table.lock:
            cache = self._table.cache
            self._share(cache.store.peers)
            self.demand = cache.read_ahead(self.keys, self.counts, self._trains)

    def _share(self, peers: Peers) -> None:
        if peers.count > 1:
            parts = peers.share(np.stack([self.keys, self.counts.astype(np.int64)], axis=1))
            keys, counts = np.concatenate(parts).T
            self.keys, _, numbers = distinct(keys)
            self.counts = np.bincount(numbers, counts).astype(np.uint32)
            self._numbers = numbers[sum(map(len, parts[: peers.index])) :][self._numbers]

    def answer_with_rows(self) -> list[Slots]:
        """For an evaluation that leaves the cache alone, since that is another thread's."""
        block = self._table.read_block(self.keys, self.demand.ahead)
        slots = np.where(block.has_row, np.arange(self.keys.size), NO_ROW)  # type: ignore[arg-type]
        return self.answer(slots.astype(np.int32), None, False, padded(block.rows))

    def answer(
        self, slots: np.ndarray, lease: Lease | None, trains: bool, rows: Any = None
    ) -> list[Slots]:
        """For each feature, given the slot of each of `keys`."""
        answers, start = [], 0
        for feature, places, count in self._features:
            own = slice(start, start + count)
            ids = slots[own] if self.counts is None else take(slots, self._numbers[own])
            if count < feature.keys.size:
                found, ids = ids, np.full(feature.keys.size, NO_ROW, np.int32)
                ids[places] = found
            ids = laid_out_as(feature, ids.reshape(feature.keys.shape))
            answers.append(Slots(ids, self._table, trains, lease, rows))
            start += count
        return answers


class DeviceRequest(Request):
    """The device finds its cached keys, so that the host looks up only the misses.

    Making it starts the probe. `read_ahead` waits for that, so it is called a step later.
    """

    def __init__(self, table: OffloadedTable, features: Sequence[Keys], trains: bool) -> None:
        self._table, self._given, self._trains = table, features, trains
        self._all_keys = np.concatenate([feature.keys.reshape(-1) for feature in features])
        is_usable, start = np.zeros(self._all_keys.size, bool), 0
        for feature in features:
            keys, offsets = feature.keys, feature.offsets
            mask = table.usable(keys, offsets, table.padding_id)
            used = keys.size if offsets is None else int(offsets[-1])
            is_usable[start : start + used] = True if mask is None else mask
            start += keys.size
        with table.lock:
            self._index = table.cache.device_index
            self._groups = self._index.probe(self._all_keys, is_usable)

    def read_ahead(self) -> None:
        hits, total = np.asarray(self._groups.sizes).tolist()
        slots, positions, counts = np.asarray(self._groups.members)[:, :total]
        keys = self._all_keys.take(positions)
        self._misses = misses = distinct(keys[hits:])
        self.keys = np.concatenate([keys[:hits], misses.keys])
        self.counts = np.concatenate([counts[:hits].view(np.uint32), misses.counts])
        self._named = np.pad(slots[:hits], (0, misses.keys.size), constant_values=ABSENT)
        with self._table.lock:
            cache = self._table.cache
            self.demand = cache.read_ahead(self.keys, self.counts, self._trains, self._named)

    def answer(
        self, slots: np.ndarray, lease: Lease | None, trains: bool, rows: Any = None
    ) -> list[Slots]:
        if lease is not None:
            news = np.flatnonzero(lease.slots != self._named)
            self._index.remember(self.keys[news], lease.slots[news], self._named[news])
        hits = self.keys.size - self._misses.keys.size
        by_group = np.concatenate([slots[:hits], slots[hits:].take(self._misses.numbers)])
        shapes = [feature.keys.shape for feature in self._given]
        each = zip(self._given, self._index.slots_of(self._groups, by_group, shapes), strict=True)
        return [
            Slots(laid_out_as(keys, ids), self._table, trains, lease, rows) for keys, ids in each
        ]
