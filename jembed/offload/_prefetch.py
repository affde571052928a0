"""Feeds batches to a model with offloaded tables.

Looking ahead only reads. A cache changes when a batch is yielded, and on the caller's thread. So
there is nothing to undo when a loop ends early, evaluates or saves in between.
"""

import collections
import contextlib
import dataclasses
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Self

import jax
from jax.tree_util import PyTreeDef

from jembed._core._interrupts import finish_steps, uninterrupted
from jembed._ids._keys import Keys, checked_keys
from jembed._ids._slots import Lease
from jembed.offload._device_requests import request_for
from jembed.offload._models import TableNames, offloaded_tables, use_optimizer
from jembed.offload._peers import Peers
from jembed.offload._requests import Request, as_resident_ids
from jembed.offload._store import StoreError
from jembed.offload._swaps import Swaps
from jembed.offload._table import OffloadedTable
from jembed.offload._trainer import Trainer


def prefetch(
    batches: Iterable[Any],
    model: Any,
    optimizer: Any = None,
    *,
    train: bool = True,
    depth: int = 2,
    hold: int = 1,
) -> "Prefetcher":
    """Loads each batch's rows into the offloaded tables' caches, and then yields the batch.

    It finds `Keys` anywhere in a batch. They belong to the table or feature that their `table`
    names, or else to the one that their place in the batch names, such as a dict's key, or else to
    the model's only offloaded table.

    After a `StoreError`, the same iterator can go on, starting with the batch that failed. If a
    cache is sharded over several processes, each feeds its own part, and all need equally many
    batches.

    Args:
        batches: An iterable of pytrees that hold `Keys`.
        model: The NNX module whose variables the step updates.
        optimizer: The model's `jembed.Optimizer`, whose state travels with the rows. Only training
            needs it.
        train: Whether the batches are for training. With `False`, the tables stay as they are: no
            row is made or gets a gradient, and no key is counted.
        depth: How many batches to read ahead. They are taken from `batches` even if the loop ends
            early.
        hold: How many of the latest batches are valid at once. Raise it to accumulate gradients.

    Returns:
        A `Prefetcher`, which is an iterator over the batches. In each, `Slots` stand in place of an
        offloaded table's `Keys`. The `Keys` of any other table become plain ids or `Bags`.

    Raises:
        ValueError: If `depth` is negative, `hold` is less than 1, or training lacks the model's
            optimizer. During iteration, also if a batch has more distinct keys than the cache has
            rows.
        TypeError: If the optimizer of an offloaded table is not a `jembed.Optimizer`.
        KeyError: During iteration, if `Keys` name no single table.
        IndexError: During iteration, if a key is out of its table's range, unless `out_of_range` is
            "skip".
        StoreError: During iteration, if a store cannot be read or written.

    Examples:
        >>> import jembed, optax
        >>> from flax import nnx
        >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
        >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
        >>> optimizer = jembed.Optimizer(embed, optax.sgd(0.1), sparse=jembed.optim.sgd(0.5))
        >>> embed.write([2**60], [[1.0, 2.0]])
        >>> for slots in jembed.prefetch([jembed.Keys([2**60])], embed, optimizer):
        ...     grads = jembed.grad(lambda embed: embed(slots).sum())(embed)
        ...     optimizer.update(embed, grads)
        >>> embed.read([2**60]).tolist()
        [[0.5, 1.5]]
    """
    for name, value, least in (("depth", depth, 0), ("hold", hold, 1)):
        if operator.index(value) < least:
            raise ValueError(f"{name} is {value}, but must be at least {least}.")
    return Prefetcher(iter(batches), model, optimizer, train, depth, hold)


@dataclasses.dataclass
class _Waiting:
    leaves: list[Any]
    structure: PyTreeDef
    requests: dict[OffloadedTable, Request]
    places: dict[OffloadedTable, list[int]]


def _finish_reading_ahead(batch: _Waiting | Exception) -> None:
    for request in batch.requests.values() if isinstance(batch, _Waiting) else ():
        if request.demand is None:
            request.read_ahead()


class Prefetcher(Iterator[Any]):
    """The iterator that `prefetch` returns. As a context manager, it calls `close` on exit.

    Examples:
        >>> import jembed
        >>> from flax import nnx
        >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
        >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
        >>> with jembed.prefetch([jembed.Keys([7])], embed, train=False) as batches:
        ...     [embed(slots).shape for slots in batches]
        [(1, 2)]
    """

    def __init__(
        self, source: Iterator, model: Any, optimizer: Any, train: bool, depth: int, hold: int
    ) -> None:
        self._held: collections.deque[list[Lease]] = collections.deque()
        self._waiting: collections.deque[_Waiting | Exception] = collections.deque()
        self._ready: list[Any] = []
        """The batch whose rows are in place, in case Ctrl-C comes before it is returned."""
        self._source: Iterator | None = source
        self._optimizer, self._train = optimizer, train
        self._depth, self._hold, self._yielded = depth, hold, 0
        self._names, self._tables = TableNames(model), offloaded_tables(model)
        if train and self._tables and optimizer is None:
            raise ValueError(
                "prefetch needs the optimizer, since its state travels with the rows. To evaluate,"
                " pass train=False."
            )
        trainers = {} if optimizer is None else use_optimizer(self._tables, optimizer)
        self._trained: dict[OffloadedTable, Trainer] = trainers if train else {}
        self._params = {table: table.param for table in self._tables.values()}
        peers = (table.cache.store.peers for table in self._params)
        self._peers = max(peers, key=lambda each: each.count, default=Peers())
        self._first_step = optimizer.step.get_value() if self._trained else None
        self._step_at_last_batch: Any = None
        for table in self._params:
            table.note_thread()
        for table in self._trained:
            table.batches_yielded = 0

    def __next__(self) -> Any:
        if not self._ready:
            if self._trained:
                finish_steps(self)
            try:
                self._advance()
            except Exception:
                # The traceback keeps this iterator alive, and another may need the slots.
                self._abandon_held(True)
                raise
        self._yielded += 1
        for table in self._trained:
            table.batches_yielded = self._yielded
        return self._ready.pop()

    def is_mid_step(self) -> bool:
        """Whether the latest batch awaits its step, or the results of that are not back yet."""
        if self._step_at_last_batch is None:
            return False
        is_donated = any(table.is_donated() for table in self._trained)
        return is_donated or self._optimizer.step.get_raw_value() is self._step_at_last_batch

    def _abandon_held(self, is_abandoned: bool) -> None:
        for leases in self._held:  # It uses no global, since at exit it may outlast them.
            for lease in leases:
                lease.is_abandoned = is_abandoned

    def _advance(self) -> None:
        self._step_at_last_batch = None
        self._abandon_held(False)
        for table, param in self._params.items():  # Another call may have had other variables.
            table.use(param)
        # The device got these probes before the last step, so that step is not waited for.
        for earlier in self._waiting:
            _finish_reading_ahead(earlier)
        # An error waits for its turn, so that the batches before it are not lost.
        while (
            self._source is not None and len(self._waiting) <= self._depth and not self._has_error()
        ):
            self._look_ahead()
        if not self._waiting:
            self.close()
            raise StopIteration
        _finish_reading_ahead(self._waiting[0])
        if isinstance(batch := self._waiting.popleft(), Exception):
            raise batch
        while len(self._held) >= self._hold:
            self._release(self._held.popleft())
        with contextlib.ExitStack() as locks:
            for table in sorted(batch.requests, key=id):
                locks.enter_context(table.lock)
            self._serve(batch)

    def _has_error(self) -> bool:
        return bool(self._waiting) and isinstance(self._waiting[-1], Exception)

    def _look_ahead(self) -> None:
        try:
            batch = self._peers.together(self._read_source)
            self._check_peers_have(batch)
        except Exception as error:
            self._waiting.append(error)
            return
        if batch is None:
            self._source = None
            return
        for request in batch.requests.values():
            if not request.waits_for_the_device:
                request.read_ahead()
        self._waiting.append(batch)

    def _read_source(self) -> _Waiting | None:
        assert self._source is not None
        try:
            batch = next(self._source)
        except StopIteration:
            return None
        named, structure = jax.tree.flatten_with_path(batch, is_leaf=lambda x: isinstance(x, Keys))
        leaves, places = [leaf for _, leaf in named], collections.defaultdict(list)
        for place, (path, leaf) in enumerate(named):
            if isinstance(leaf, Keys):
                leaves[place] = leaf = checked_keys(leaf)
                names = tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
                if (table := self._names.find(leaf.table, names)) is None:
                    leaves[place] = as_resident_ids(leaf)
                else:
                    places[table].append(place)
        requests = {
            table: request_for(table, [leaves[p] for p in own], table in self._trained)
            for table, own in places.items()
        }
        return _Waiting(leaves, structure, requests, places)

    def _check_peers_have(self, batch: _Waiting | None) -> None:
        if self._peers.count > 1:
            present = (batch is not None and table in batch.requests for table in self._params)
            everyone = self._peers.numbers(batch is not None, *present)
            if (everyone != everyone[0]).any():
                self._source = None
                raise ValueError(
                    "the processes have different numbers of batches, or Keys for different tables."
                    " Give those that run out empty batches."
                )

    def _serve(self, batch: _Waiting) -> None:
        swapped, answers = {}, {}
        later = [each.requests for each in self._waiting if isinstance(each, _Waiting)]
        try:
            for table, request in batch.requests.items():
                if table in self._trained:
                    table.start_training(self._trained[table])
                if table.note_thread() and not self._train:
                    answers[table] = request.answer_with_rows()
                else:
                    step = self._optimizer.step if table in self._trained else None
                    demands = [each[table].demand for each in later if table in each]
                    wanted = [demand.wanted for demand in demands if demand is not None]
                    swapped[table] = table.cache.prepare(request.demand, wanted, step)
                    table.make_room_for(swapped[table])
            swaps = Swaps({table.opened(): swap for table, swap in swapped.items()})
        except (StoreError, KeyboardInterrupt):
            self._waiting.appendleft(batch)
            raise
        with uninterrupted():
            self._held.append([])
            for table, (slots, lease) in zip(swapped, swaps.apply(), strict=True):
                self._held[-1].append(lease)
                answers[table] = batch.requests[table].answer(slots, lease, self._train)
            for table, own in answers.items():
                for place, answer in zip(batch.places[table], own, strict=True):
                    batch.leaves[place] = answer
            self._ready.append(batch.structure.unflatten(batch.leaves))
            if self._trained:
                self._step_at_last_batch = self._optimizer.step.get_raw_value()

    def _release(self, leases: list[Lease]) -> None:
        for lease in leases:
            lease.is_valid = False
        if self._first_step is None:
            return
        if self._optimizer.step.get_value() is not self._first_step:
            self._first_step = None
        elif any(lease.awaits_step for lease in leases):
            self._first_step = None
            warnings.warn(
                "a training batch has been used, but the optimizer that prefetch was given has"
                " taken no step. If the step returns a new model and optimizer, put them back with"
                " nnx.update, or the rows go to the wrong cache. To accumulate gradients raise"
                " `hold`, and to evaluate pass train=False.",
                RuntimeWarning,
                stacklevel=4,
            )

    def close(self) -> None:
        """Stops reading ahead, and drops the batches that were read but not yielded.

        The batches that were yielded last stay valid until their tables serve another.

        Examples:
            >>> import jembed
            >>> from flax import nnx
            >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
            >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
            >>> batches = jembed.prefetch([jembed.Keys([7])], embed, train=False)
            >>> batches.close()
            >>> list(batches)
            []
        """
        self._source = None
        self._waiting.clear()
        self._ready.clear()
        self._abandon_held(True)
        self._held.clear()
        self._step_at_last_batch = None

    def __del__(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
