"""A table's side of its store: opens it, checks that it is the table's, and flushes it."""

import contextlib
import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from jembed._core._offload_options import BackendType, Offload
from jembed._core._warnings import RecoveryWarning
from jembed._pickled import pickled
from jembed.offload._initial_values import InitialValues, are_alike
from jembed.offload._peers import Peers
from jembed.offload._records import RecordFormat, StateColumn
from jembed.offload.stores._base import CheckManifest, Manifest, Store, StoreError
from jembed.offload.stores._dram import DramStore, SpillingStore
from jembed.offload.stores._queue import StoreQueue
from jembed.offload.stores._redis_store import PsStore
from jembed.offload.stores._ssd import SsdStore

DEFAULT_DRAM_BYTES = 1 << 30
DEFAULT_TIMEOUT = 10.0


@pickled
class Flush(NamedTuple):
    """Identifies one flush of an offloaded table's store, as `flush` and `last_flush` give it.

    Attributes:
        number: How many flushes the store has had. A new store is at 0.
        batches: How many batches the table had been trained on by then.

    Examples:
        >>> import jembed
        >>> from flax import nnx
        >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
        >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
        >>> embed.flush().number
        1
    """

    number: int
    batches: int


class Training(NamedTuple):
    """The rule that the stored state is for."""

    rule: str
    state: tuple[StateColumn, ...]

    def matches(self, other: "Training") -> bool:
        mine, theirs = ([column[:3] for column in each.state] for each in (self, other))
        return self.rule == other.rule and mine == theirs

    def __str__(self) -> str:
        return f"{self.rule} ({', '.join(column.name for column in self.state) or 'no state'})"


@dataclasses.dataclass(frozen=True)
class Identity:
    """What a store must have in common with the table that opens it."""

    features: int
    dtype: str
    num_embeddings: int | None
    processes: int


def open_store(options: Offload, name: str | None, part: int, check: CheckManifest) -> Store:
    """The store for one process's part of the table `name`."""
    # A name is never trusted as a path, and braces would send a whole table to one node.
    label = "table" if name is None else "table-" + quote(name, safe="")
    label += f"@{part}" if part else ""
    if options.backend is BackendType.DRAM:
        return DramStore()
    if options.backend is BackendType.PS:
        prefix = "jembed" if options.prefix is None else options.prefix
        timeout = options.timeout or DEFAULT_TIMEOUT
        assert options.url is not None
        return PsStore(options.url, f"{prefix}:{label}", timeout, check)
    disk = SsdStore(None if options.path is None else Path(options.path, label), check)
    if options.backend is BackendType.SSD:
        return disk
    return SpillingStore(disk, options.dram_bytes or DEFAULT_DRAM_BYTES)


class StoreClient:
    """The calls that involve `peers` are collectives.

    Attributes:
        seed: of the initial values. That of a store which exists already replaces the table's.
        batches: how many the table has been trained on.
        training: None until a row has been trained.
    """

    def __init__(
        self,
        options: Offload,
        name: str | None,
        label: str,
        identity: Identity,
        peers: Peers,
        initial_values: InitialValues,
    ) -> None:
        self.label, self.identity, self.peers = label, identity, peers
        self.seed, self.batches, self.last_flush = initial_values.seed, 0, Flush(0, 0)
        self._sample = functools.lru_cache(1)(initial_values.sample)
        # A row that was never trained is in no store, so it depends on the embedding_init.
        self._lacks_rows = identity.num_embeddings is not None and bool(options.path or options.url)
        self.training: Training | None = None
        opened: list[Store] = []
        try:
            peers.together(
                lambda: opened.append(open_store(options, name, peers.index, self._adopt))
            )
            self._start_if_new(opened[0])
            self._report_recovery(opened[0].was_left_open, options)
        except BaseException:
            for store in opened:
                with contextlib.suppress(StoreError):
                    store.close(is_flushed=not store.was_left_open)
            raise
        self.queue = StoreQueue(opened[0])

    def _adopt(self, manifest: Manifest) -> None:
        try:
            identity = Identity(**manifest["identity"])
            self.last_flush = Flush(*map(int, manifest["flush"]))
            self.seed = self.seed if manifest["seed"] is None else tuple(manifest["seed"])
            if manifest["training"] is not None:
                rule, columns = manifest["training"]
                state = (StateColumn(name, tuple(shape), *rest) for name, shape, *rest in columns)
                self.training = Training(rule, tuple(state))
        except (KeyError, TypeError, ValueError) as error:
            raise StoreError(f"the manifest in the store of {self.label} is damaged.") from error
        self.batches = self.last_flush.batches
        for field, stored in dataclasses.asdict(identity).items():
            if (own := getattr(self.identity, field)) != stored:
                raise ValueError(
                    f"{self.label} has {field}={own}, but its store was made with {field}={stored}."
                    " Open it as it was made, or give the table another store; jembed.save and"
                    " jembed.restore move a table between them."
                )
        if (first := manifest.get("first")) and not are_alike(self._sample(self.seed), first):
            raise ValueError(
                f"{self.label} has another embedding_init than its store was made with, so the rows"
                " that were never trained would change. Pass the same one, or give the table"
                " another store."
            )

    def _start_if_new(self, store: Store) -> None:
        is_new, flushes = self.peers.numbers(store.manifest is None, self.last_flush.number).T
        if is_new.any() and flushes.any():
            raise StoreError(
                f"the store of {self.label} is at flush {flushes.max()}, but the part of process"
                f" {is_new.argmax()} is gone. Put it back where that process looks for it, or"
                " restore a checkpoint into a table with another path or prefix."
            )
        if is_new.any():
            first = self._manifest(self.last_flush)
            self.peers.together(lambda: store.flush(first) if store.manifest is None else None)

    def _report_recovery(self, was_left_open: bool, options: Offload) -> None:
        numbers = sorted(set(self.peers.numbers(self.last_flush.number)[:, 0].tolist()))
        if not was_left_open and len(numbers) == 1:
            return
        number, batches = self.last_flush
        rows = "Its rows are at least as new as" if options.url else "It is back at exactly"
        warnings.warn(
            f"the store of {self.label} was not closed. {rows} flush {number}, which followed"
            f" {batches:,} training batches."
            + f" The processes' parts are at different flushes: {numbers}."
            * (len(numbers) > 1),
            RecoveryWarning,
            stacklevel=2,
        )

    def _manifest(self, flush: Flush) -> dict[str, Any]:
        return {
            "identity": dataclasses.asdict(self.identity),
            "flush": flush,
            "seed": self.seed,
            "training": self.training,
            "first": self._sample(self.seed) if self._lacks_rows and self.seed else None,
        }

    def check_training(self, training: Training) -> None:
        if self.training is not None and not self.training.matches(training):
            raise ValueError(
                f"{self.label} has been trained with {self.training}, so its store cannot serve"
                f" {training}. Use that rule, or copy the rows to a new table with iter_rows and"
                " write."
            )

    def note_training(self, training: Training) -> None:
        """Comes before the first record with state, which a server keeps even without a flush."""
        if self.training is None:
            manifest = self._manifest(self.last_flush) | {"training": training}
            self.call(lambda store: store.describe(manifest))
            self.training = training

    def format_with(self, training: Training | None) -> RecordFormat:
        known = training or self.training
        return RecordFormat(
            self.identity.features, self.identity.dtype, known.state if known else ()
        )

    def call(self, work: Any) -> Any:
        """`work(store)` in every process."""
        return self.peers.together(lambda: self.queue.call(work))

    def wait(self) -> None:
        """For the writes of every process."""
        self.peers.together(self.queue.wait)

    def flush(self) -> Flush:
        flush = Flush(int(self.peers.numbers(self.last_flush.number).max()) + 1, self.batches)
        manifest = self._manifest(flush)
        self.call(lambda store: store.flush(manifest))
        self.last_flush = flush
        return flush
