"""Ids and offsets as the user gave them, which the kernels check while they read them.

An id is checked where it is used. A bad offset empties every bag from there on, so all offsets are
checked first: by each warp if they are few, and otherwise by a task in the launch before.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jembed._core import _fault_log
from jembed._core._fault_log import RECORD_WORDS
from jembed._core._host_reports import FaultRecord
from jembed._core._kernel_types import IdPolicy
from jembed._ids._bad_ids import FaultKind, FaultReader, fault_record, sanitize_ids
from jembed.pallas_kernels._tiling import BLOCK_SIZES, THREAD, WARP
from jembed.pallas_kernels.teams._launch import Task, int32s
from jembed.pallas_kernels.teams._team import ALWAYS, NOWHERE, Ref, Scalar, Team, first_true

NO_BAG = np.int32(-1)
_ZERO = np.int32(0)


class Id(NamedTuple):
    row: Array
    """Only meaningful if it is present."""
    is_present: Array
    is_bad: Array
    """Whether it is neither a row nor the padding id."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Flat ids, in bags that have offsets, in bags of one size, or in none."""

    ids: Any
    offsets: Any
    policy: IdPolicy = dataclasses.field(metadata={"static": True})
    bag_size: int | None = dataclasses.field(metadata={"static": True})
    survey: Any = None
    """The first bad offset in each part of the offsets, or NOWHERE."""
    first_bad_offset: Any = None
    """A scalar, which `checked` sets."""

    @classmethod
    def of(
        cls, ids: Array, offsets: Any, policy: IdPolicy, bag_size: int | None, interpret: bool
    ) -> Self:
        if xla_must_check(policy, interpret):
            (ids, offsets), policy = sanitize_ids(ids, offsets, policy), IdPolicy(policy.num_rows)
        return cls(ids, None if bag_size else offsets, policy, bag_size)

    @property
    def num_ids(self) -> int:
        return self.ids.shape[0]

    @property
    def num_bags(self) -> int:
        return self.num_ids // self.bag_size if self.bag_size else self.offsets.shape[0] - 1

    @property
    def readers(self) -> tuple[FaultReader, ...]:
        """By kind of fault; none unless the policy is to warn."""
        kinds = list(FaultKind)[: 1 if self.offsets is None else 2]
        warns = self.policy.out_of_range == "warn"
        return tuple(FaultReader.of(kind, self.policy, self.num_ids) for kind in kinds if warns)

    @property
    def has_good_offsets(self) -> Scalar:
        return ALWAYS if self.offsets is None else self.first_bad_offset == NOWHERE

    def read_id(self, team: Team, position: Scalar, wanted: Scalar = ALWAYS) -> Id:
        value, padding_id = team.read(self.ids, position, wanted), self.policy.padding_id
        limits = np.iinfo(value.dtype)
        if padding_id is not None and limits.min <= padding_id <= limits.max:
            wanted = wanted & (value != padding_id)
        in_range = (value >= 0) & (value < self.policy.num_rows)
        return Id(value.astype(np.int32), in_range & wanted, ~in_range & wanted)

    def extent(self, team: Team, bag: Array) -> tuple[Array, Array]:
        """Where a bag starts, and its length. Whatever the offsets are, it lies within the ids."""
        if self.bag_size:
            # Given a constant length, LLVM unrolls whole loops and takes every register.
            return bag * self.bag_size, team.opaque(np.int32(self.bag_size))
        start, end = team.read(self.offsets, bag), team.read(self.offsets, bag + 1)
        if self.first_bad_offset is None:
            is_good = (start >= 0) & (start <= end) & (end <= self.num_ids)
        else:
            is_good = bag + 1 < self.first_bad_offset
        start, end = (jnp.where(is_good, at.astype(np.int32), _ZERO) for at in (start, end))
        return start, end - start

    def bag_at(self, team: Team, position: Array, *among: Scalar, probes: int = 4) -> Array:
        """The bag of an id, from the first of `among` to the second, which stands for none."""
        if self.bag_size:
            return lax.div(position, np.int32(self.bag_size))
        wide = position.astype(self.offsets.dtype)
        low, high = among or (_ZERO, np.int32(self.num_bags))
        return first_true(
            team,
            lambda bag, wanted: team.read(self.offsets, bag + 1, wanted) > wide,
            low,
            high,
            probes,
        )

    def survey_tasks(self) -> list[Task]:
        """The task, if one is needed, whose result is the `survey`."""
        most = BLOCK_SIZES["pool"].chunk
        if self.offsets is None or self.offsets.size <= most:
            return []
        num_parts = min(most, math.ceil(self.offsets.size / (2 * most)))
        return [Task(_survey_part, self, int32s(num_parts), num_parts, WARP)]

    def checked(self, warp: Team) -> Self:
        """Itself, knowing which offsets are good."""
        if self.offsets is None:
            return self
        if self.survey is None:
            first = self._first_bad_offset(warp, _ZERO, self.offsets.shape[0])
        else:
            first = warp.least(
                self.survey.shape[0],
                lambda part, wanted: warp.read(self.survey, part, wanted),
                WARP.rows_in_flight,
            )
        return dataclasses.replace(self, first_bad_offset=first)

    def _first_bad_offset(self, warp: Team, first: Scalar, count: Any) -> Array:
        def place_if_bad(turn: Array, wanted: Scalar) -> Array:
            at = first + turn
            offset = warp.read(self.offsets, at, wanted)
            before = warp.read(self.offsets, at - 1, wanted & (at > 0))
            most = jnp.where(at > 0, np.int32(self.num_ids), _ZERO).astype(offset.dtype)
            return jnp.where((offset < before) | (offset > most), at, NOWHERE)

        return warp.least(count, place_if_bad, WARP.rows_in_flight)

    def report_id(self, team: Team, position: Array, bag: Scalar, where: Scalar = ALWAYS) -> None:
        """Warns of the id at `position`, unless that is NOWHERE or an offset is bad."""
        if not self.readers:
            return

        @pl.when((position != NOWHERE) & where & self.has_good_offsets)
        def _() -> None:
            record = fault_record(position, team.read(self.ids, position), bag)
            team.write_record(self.readers[FaultKind.ID], record)

    def report_offset(self, team: Team, where: Scalar) -> None:
        """Warns of the first bad offset, if there is one."""
        if not self.readers or self.offsets is None:
            return

        @pl.when(where & ~self.has_good_offsets)
        def _() -> None:
            at = self.first_bad_offset
            value, before = team.read(self.offsets, at), team.read(self.offsets, at - 1, at > 0)
            team.write_record(self.readers[FaultKind.OFFSET], fault_record(at, value, before))


def xla_must_check(policy: IdPolicy, interpret: bool) -> bool:
    """A kernel cannot fail a call, nor warn without the fault log. The host then waits for XLA."""
    cannot_warn = policy.out_of_range == "warn" and not (interpret or _fault_log.for_gpus())
    return policy.out_of_range == "error" or cannot_warn


def _survey_part(warp: Team, part: Array, batch: Batch, survey: Any) -> None:
    size = batch.offsets.shape[0]
    share = math.ceil(size / survey.shape[0])
    count = jnp.minimum(size - part * share, np.int32(share))
    warp.write(survey, part, batch._first_bad_offset(warp, part * share, count))


def write_records(records: Sequence[FaultRecord], interpret: bool) -> Array:
    """Logs the faults that XLA's own checks found. The int32 zero that it returns must be used."""
    readers = [reader for reader, _ in records]

    def kernel(team: Team, index: Array, all_words: Ref, zeros: Ref) -> None:
        words = [team.read(all_words, index * RECORD_WORDS + i) for i in range(RECORD_WORDS)]
        for turn, reader in enumerate(readers):
            pl.when((index == turn) & (words[0] != 0))(
                functools.partial(team.write_record, reader, words)
            )
        team.write(zeros, index, index * 0)

    words = jnp.stack([jnp.asarray(word, np.int32) for _, record in records for word in record])
    task = Task(kernel, words, int32s(len(records)), len(records), THREAD, readers=readers)
    return task.run("jembed_write_records", interpret)[0]
