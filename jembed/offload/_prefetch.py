"""Feeds batches to a model with offloaded tables.

Looking ahead only reads. A cache changes when a batch is yielded, and on the caller's thread. So
there is nothing to undo when a loop ends early, evaluates or saves in between.
"""

import collections
import contextlib
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from jembed._core._followed import follow, newest_value
from jembed._core._warnings import warn_slow
from jembed._ids._slots import Lease
from jembed._system._interrupts import Grace, uninterrupted
from jembed.offload._batches import Batch, TableNames
from jembed.offload._loader import Source
from jembed.offload._models import offloaded_tables, use_optimizer
from jembed.offload._optimizer_state import Trainer
from jembed.offload._peers import Peers
from jembed.offload._table import OffloadedTable
from jembed.offload.cache._cache import Swaps
from jembed.offload.cache._leases import UnappliedGradient
from jembed.offload.stores._base import StoreError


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

    In a loop that trains an offloaded table, Ctrl-C waits until the loop asks for the next batch,
    for two seconds at most. So it leaves the last whole step.

    A table's cache serves the thread that last trained the table, or else the one that made it. On
    any other thread, an evaluation batch brings its own rows.

    Args:
        batches: An iterable of pytrees that hold `Keys`. If its iterator has `get_state` and
            `set_state`, as grain's do, its state is always that after the last batch yielded.
        model: The NNX module to train. The step may update it and the optimizer in place, as under
            `nnx.jit`, or return new ones, as under `jax.jit`.
        optimizer: The model's `jembed.Optimizer`, whose state travels with the rows. Only training
            needs it.
        train: Whether the batches are for training. With `False`, the tables stay as they are: no
            row is made or gets a gradient, and no key is counted.
        depth: How many batches to read ahead. If the loop ends early, an iterator with a state gets
            them back. Those of any other come first in the next `prefetch` of that iterator.
        hold: How many of the latest batches are valid at once. Raise it to accumulate gradients.

    Returns:
        A `Prefetcher`, which is an iterator over the batches. In each, `Slots` stand in place of an
        offloaded table's `Keys`. The `Keys` of any other table become plain ids or `Bags`.

    Raises:
        ValueError: If `depth` is negative, `hold` is less than 1, or training lacks the model's
            optimizer. During iteration, also if a batch has more distinct keys than the cache has
            rows, or the step of a training batch does not reach the optimizer.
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
    return Prefetcher(Source(batches), model, optimizer, train, depth, hold)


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
        self, source: Source, model: Any, optimizer: Any, train: bool, depth: int, hold: int
    ) -> None:
        self._held: collections.deque[list[Lease]] = collections.deque()
        self._waiting: collections.deque[Batch | Exception] = collections.deque()
        self._ready: list[tuple[Any, Any]] = []
        """The batch whose rows are in place, in case Ctrl-C comes before it is returned."""
        self._source, self._epoch, self._has_ended = source, source.epoch, False
        self._grace = Grace()
        self._train = train
        self._depth, self._hold, self._yielded = depth, hold, 0
        self._names, self._tables = TableNames(model), offloaded_tables(model)
        if not self._tables:
            self._depth = 0
        elif depth and not source.can_read_ahead:
            self._depth = 0
            warn_slow(
                "prefetch reads nothing ahead, since the loader's state would skip those batches."
                " Pass the loader itself, with no generator or map around it, and take the state"
                " from what prefetch returns."
            )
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
        self._step = optimizer.step if self._trained else None
        self._first_step = newest_value(self._step) if self._trained else None
        for table in self._trained:
            table.batches_yielded = 0

    def __next__(self) -> Any:
        if self._tables:  # Ctrl-C inside a call to a store's thread could leave its lock held.
            self._grace.begin()
        if self._epoch != self._source.epoch:
            self._epoch, self._has_ended = self._source.epoch, False
            self._waiting.clear()
            self._ready.clear()
        if not self._ready:
            try:
                self._serve_next()
            except Exception:
                # The traceback keeps this iterator alive, and another may need the slots.
                self._abandon_held(True)
                self._grace.end(may_raise=True)
                raise
        if not self._trained:
            self._grace.end(may_raise=True)
        self._yielded += 1
        for table in self._trained:
            table.batches_yielded = self._yielded
        self._source.note_yielded(self._ready[-1][1])
        return self._ready.pop()[0]

    def _serve_next(self) -> None:
        """The host's part of one step."""
        # Map keys: read `depth` batches ahead, and ask the stores for the keys that they miss.
        batch = self._next_batch()
        self._release_oldest()
        later = [each.requests for each in self._waiting if isinstance(each, Batch)][1:]
        with contextlib.ExitStack() as locks:
            for table in sorted(batch.requests, key=id):
                locks.enter_context(table.lock)

            # Fetch: wait for the records of this batch. That may fail, and changes no cache.
            fetched, answers = {}, {}
            with self._dropping_if_bad(batch):
                for table, request in batch.requests.items():
                    if not (self._train or table.owns_cache()):
                        answers[table] = request.answer_with_rows()
                        continue
                    demands = [x[table].demand for x in later if table in x and x[table].demand]
                    trainer = self._trained[table].follow() if table in self._trained else None
                    fetched[table] = table.fetch(request.demand, demands, trainer)
                swaps = Swaps({table.opened(): swap for table, swap in fetched.items()})

            with uninterrupted():
                # Swap: the records take their slots, and changed ones leave for the stores.
                self._waiting.popleft()
                self._held.append([])
                for table, (slots, lease) in zip(fetched, swaps.apply(), strict=True):
                    self._held[-1].append(lease)
                    answers[table] = batch.requests[table].answer(slots, lease, self._train)

                # Yield: the batch has `Slots` in the place of its `Keys`.
                self._ready.append((batch.with_slots(answers), batch.state))

    def get_state(self) -> Any:
        """Gives the loader's own state as of the last batch yielded, to save with a checkpoint.

        Returns:
            What the `get_state` of the loader's iterator returned after that batch.

        Raises:
            TypeError: If that iterator has no `get_state` and `set_state`.

        Examples:
            >>> import grain, jembed
            >>> from flax import nnx
            >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
            >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
            >>> loader = grain.MapDataset.range(9).map(lambda key: jembed.Keys([key]))
            >>> batches = jembed.prefetch(loader, embed, train=False)
            >>> first = next(batches)
            >>> batches.get_state()
            {'next_index': 1}
        """
        return self._source.get_state()

    def set_state(self, state: Any) -> None:
        """Moves the loader to a state, and drops the batches that were read ahead.

        Args:
            state: What `get_state` returned.

        Raises:
            TypeError: If the loader's iterator has no `get_state` and `set_state`.

        Examples:
            >>> import grain, jembed
            >>> from flax import nnx
            >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
            >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
            >>> loader = grain.MapDataset.range(9).map(lambda key: jembed.Keys([key]))
            >>> batches = jembed.prefetch(loader, embed, train=False)
            >>> batches.set_state({"next_index": 7})
            >>> len(list(batches))
            2
        """
        self._source.set_state(state)

    def start_prefetch(self) -> None:
        """Lets the loader start its own workers, as grain asks of an iterator that it restores.

        Examples:
            >>> import grain, jembed
            >>> from flax import nnx
            >>> embed = jembed.Embed(9, 2, rngs=nnx.Rngs(0))
            >>> batches = jembed.prefetch(grain.MapDataset.range(9), embed, train=False)
            >>> batches.start_prefetch()
            >>> next(batches)
            0
        """
        self._source.start_prefetch()

    def _abandon_held(self, is_abandoned: bool) -> None:
        for leases in self._held:
            for lease in leases:
                lease.is_abandoned = is_abandoned

    def _next_batch(self) -> Batch:
        """It stays first among those that wait until its swap, so that it can be tried again."""
        self._abandon_held(False)
        for table, param in self._params.items():  # Another call may have had other variables.
            table.use(follow(param))
        # The device got these probes before the last step, so that step is not waited for.
        for earlier in self._waiting:
            if isinstance(earlier, Batch):
                earlier.read_ahead(waits_for_probes=True)
        while not self._has_ended and len(self._waiting) <= self._depth:
            if self._waiting and isinstance(self._waiting[-1], Exception):
                break
            self._look_ahead()
        if not self._waiting:
            self.close()
            raise StopIteration
        if isinstance(batch := self._waiting[0], Exception):
            self._waiting.popleft()
            self._source.note_last_failed()
            raise batch
        batch.read_ahead(waits_for_probes=True)
        return batch

    def _look_ahead(self) -> None:
        try:
            batch = self._peers.together(self._read_source)
            self._check_peers_have(batch)
        except Exception as error:  # It waits for its turn, so that no batch before it is lost.
            self._waiting.append(error)
            return
        if batch is None:
            self._has_ended = True
        else:
            batch.read_ahead(waits_for_probes=False)
            self._waiting.append(batch)

    def _read_source(self) -> Batch | None:
        try:
            tree, state = self._source.read()
        except StopIteration:
            return None
        return Batch(tree, state, self._names, self._trained)

    def _check_peers_have(self, batch: Batch | None) -> None:
        if self._peers.count > 1:
            present = (batch is not None and table in batch.requests for table in self._params)
            everyone = self._peers.numbers(batch is not None, *present)
            if (everyone != everyone[0]).any():
                self._has_ended = True
                raise ValueError(
                    "the processes have different numbers of batches, or Keys for different tables."
                    " Give those that run out empty batches."
                )

    @contextlib.contextmanager
    def _dropping_if_bad(self, batch: Batch) -> Iterator[None]:
        try:
            yield
        except (StoreError, UnappliedGradient):
            raise
        except Exception:  # It would fail again, so the loop goes on with the next.
            self._waiting.popleft()
            self._source.note_yielded(batch.state)
            raise

    def _release_oldest(self) -> None:
        if len(self._held) >= self._hold and self._has_missed_its_step(self._held[0]):
            raise ValueError(
                "a training batch has been used, but the optimizer that prefetch was given has"
                " taken no step. A step must update that model and optimizer in place, or return"
                " them or their nnx.state; put any other result back with nnx.update. To"
                " accumulate gradients raise `hold`, and to evaluate pass train=False."
            )
        while len(self._held) >= self._hold:
            for lease in self._held.popleft():
                lease.is_valid = False

    def _has_missed_its_step(self, leases: list[Lease]) -> bool:
        """Once a step has updated the optimizer in place, a gradient may wait for a later one."""
        if self._step is None:
            return False
        is_in_place = follow(self._step) is self._step
        if is_in_place and self._step.get_raw_value() is not self._first_step:
            return False
        return any(lease.awaits_step for lease in leases)

    def close(self) -> None:
        """Stops reading ahead, and gives back the batches that were read but not yielded.

        An iterator with a state is moved back to the first of those. For any other, the next
        `prefetch` of it starts with them. The batches that were yielded last stay valid until their
        tables serve another.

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
        self._end(may_raise=True)

    def _end(self, may_raise: bool) -> None:
        self._waiting.clear()
        self._ready.clear()
        self._abandon_held(True)
        self._held.clear()
        try:
            self._source.give_back()
        finally:
            self._epoch, self._has_ended = self._source.epoch, True
            self._grace.end(may_raise=may_raise)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # By then the loader's workers, and this module's names, may be gone.
            self._end(may_raise=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
