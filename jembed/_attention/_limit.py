"""Reports a bag that is too long, as a lookup reports a bad id."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._core._host_reports import report_if
from jembed._core._kernel_types import IdPolicy, OutOfRange
from jembed._ids import _bad_ids

_NAME = "jagged_attention"


@dataclasses.dataclass(frozen=True)
class Limit:
    """That of one part of a batch."""

    capacity: Any
    max_length: int
    out_of_range: OutOfRange

    def screen(self, offsets: Array) -> Array:
        """Safe offsets of one part."""
        policy = IdPolicy(1, None, self.out_of_range, _NAME)
        safe = _bad_ids.screen_offsets(offsets, self.capacity, policy)
        if self.out_of_range == "skip":
            return safe

        def records(offsets: Array) -> list:
            bag = jnp.argmax(lengths := jnp.diff(offsets)).astype(np.int32)
            after = jnp.where(lengths[bag] > self.max_length, bag + 1, 0)
            return [(_LongBag(self.max_length), [after, lengths[bag], after, after])]

        fails = self.out_of_range == "error"
        report = functools.partial(self.report, fails=fails)
        is_long = jnp.any(jnp.diff(safe) > self.max_length)
        summary = f"a bag has more ids than the max_length of {_NAME}, {self.max_length:,}."
        return safe + report_if(
            is_long, report, safe, fails=fails, records=records, summary=summary
        )

    def report(self, offsets: np.ndarray, fails: bool) -> None:
        if isinstance(self.capacity, int):
            _bad_ids.check_concrete_offsets(offsets, self.capacity, IdPolicy(1, table_name=_NAME))
        if (lengths := np.diff(offsets)).max(initial=0) > self.max_length:
            reader, bag = _LongBag(self.max_length), int(lengths.argmax())
            if fails:
                raise ValueError(reader.describe(bag, int(lengths[bag])))
            reader([bag + 1, int(lengths[bag])])


@dataclasses.dataclass(frozen=True)
class _LongBag:
    """Warns of what a fault record says."""

    max_length: int

    def describe(self, bag: int, length: int) -> str:
        return (
            f"in {_NAME}, bag {bag} has {length:,} ids, but max_length is {self.max_length:,}."
            " Raise it, or shorten the bags."
        )

    def __call__(self, record: Sequence[int]) -> None:
        text = (
            f"{self.describe(record[0] - 1, record[1])} The ids past it give zeros and are seen by"
            ' no other; out_of_range="skip" allows that silently, and "error" fails the call.'
        )
        _bad_ids.show(text, _NAME)
