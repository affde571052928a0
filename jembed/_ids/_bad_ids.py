"""Finds bad ids and offsets, and tells the user about them."""

import collections
import dataclasses
import enum
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._core._host_reports import FaultRecord, report_if
from jembed._core._kernel_types import NO_ROW, IdPolicy
from jembed._core._warnings import BadIdWarning

_WARNINGS_PER_TABLE = 3
_shown: dict[str, dict[Any, Any]] = collections.defaultdict(dict)


class FaultKind(enum.IntEnum):
    """Numbered as in cpu_kernels/tasks/ids.h."""

    ID = 0
    OFFSET = 1


class Fault(NamedTuple):
    """The first bad id or offset of a lookup."""

    kind: int
    position: int
    value: int
    context: int
    """An id's bag (-1 if there are no bags), or the offset before a bad offset."""
    num_ids: int


def describe(fault: Fault, table_name: str, num_rows: int, where: str | None = None) -> str:
    """What was found, where, and what to do. `where` replaces an id's flat position."""
    kind, position, value, context, num_ids = fault
    if kind == FaultKind.ID:
        where = where or f"ids[{position}]" + (f" (in bag {context})" if context >= 0 else "")
        fix = (
            f"If it stands for no id, pass padding_id={value}."
            if value < 0
            else "Give the table more rows, or map the ids into its range."
        )
        return f"{table_name} has {num_rows:,} rows, but {where} is {value:,}. {fix}"
    if position == 0:
        problem = "not 0"
    elif value > num_ids:
        problem = f"past the end of the {num_ids:,} ids"
    else:
        problem = f"less than offsets[{position - 1}], which is {context:,}"
    return (
        f"in a lookup in {table_name}, offsets[{position}] is {value:,}, {problem}. Offsets start"
        " at 0, never decrease and have one entry more than there are bags."
    )


def warn(fault: Fault, table_name: str, num_rows: int) -> None:
    """Warns of a fault that a running program has left out."""
    left_out = (
        "Such ids add nothing" if fault.kind == FaultKind.ID else "The bags from there on are empty"
    )
    text = (
        f"{describe(fault, table_name, num_rows)} {left_out} and train no row;"
        ' out_of_range="skip" allows that silently, and "error" fails the call.'
    )
    show(text, table_name)


def show(text: str, source: str) -> None:
    """Gives a `BadIdWarning`, unless that table or hasher has given enough of them."""
    # Every batch has other bad ids, so Python's own "once for each text" would flood the log.
    # Past a few texts the next one is marked as seen; a change of filters still clears the marks.
    registry = _shown[source]
    key = (text, BadIdWarning, 0)
    muted = len(registry) > _WARNINGS_PER_TABLE and key not in registry
    if muted:
        registry[key] = True
    warnings.warn_explicit(text, BadIdWarning, "jembed", 0, module="jembed", registry=registry)
    if muted and len(registry) > _WARNINGS_PER_TABLE:
        registry.pop(key, None)  # Another thread may have had the same text.


@dataclasses.dataclass(frozen=True)
class FaultReader:
    """Warns of the fault in a `fault_record`."""

    kind: FaultKind
    table_name: str
    num_rows: int
    num_ids: int

    @classmethod
    def of(cls, kind: FaultKind, policy: IdPolicy, num_ids: int) -> Self:
        return cls(kind, policy.table_name, policy.num_rows, 0 if kind == FaultKind.ID else num_ids)

    def __call__(self, record: Sequence[int]) -> None:
        after, low, high, context = record
        fault = Fault(self.kind, after - 1, high << 32 | low % 2**32, context, self.num_ids)
        warn(fault, self.table_name, self.num_rows)


def fault_record(position: Any, value: Array, context: Any) -> list[Array]:
    """A traced `Fault` as four int32 words. With a position of -1, it says nothing."""
    high = value >> (32 if value.dtype.itemsize == 8 else 31)
    return [word.astype(np.int32) for word in (position + 1, value, high, context)]


def fault_records(policy: IdPolicy, ids: Array, offsets: Array | None) -> list[FaultRecord]:
    """`report_first_fault`, traced."""

    def first(is_bad: Array) -> Array:
        size = is_bad.size
        at = jnp.min(jnp.where(is_bad, jnp.arange(size, dtype=np.int32), size), initial=size)
        return jnp.where(at < size, at, -1)

    def reader(kind: FaultKind) -> FaultReader:
        return FaultReader.of(kind, policy, ids.size)

    records: list[FaultRecord] = []
    is_bad = (ids < 0) | (ids >= policy.num_rows)
    if policy.padding_id is not None:
        is_bad &= ids != policy.padding_id
    at, bag = first(is_bad), jnp.int32(-1)
    if offsets is not None:
        bad = first(_bad_offsets(jnp, offsets, ids.size))
        records.append(
            (reader(FaultKind.OFFSET), fault_record(bad, offsets[bad], offsets[bad - 1]))
        )
        bag = jnp.sum(offsets[1:] <= at.astype(offsets.dtype), dtype=np.int32)
        at = jnp.where((bad < 0) & (bag < offsets.size - 1), at, -1)
    if ids.size:
        records.append((reader(FaultKind.ID), fault_record(at, ids[at], bag)))
    return records


def error(fault: Fault, table_name: str, num_rows: int, where: str | None = None) -> Exception:
    """The exception that stands for `fault`."""
    kind = IndexError if fault.kind == FaultKind.ID else ValueError
    return kind(describe(fault, table_name, num_rows, where))


def _find_bad_offset(offsets: np.ndarray, num_ids: int) -> Fault | None:
    if offsets[0] == 0 and offsets[-1] <= num_ids and (offsets[1:] >= offsets[:-1]).all():
        return None
    at = int(_bad_offsets(np, offsets, num_ids).argmax())
    return Fault(FaultKind.OFFSET, at, int(offsets[at]), int(offsets[max(at - 1, 0)]), num_ids)


def check_concrete_offsets(offsets: np.ndarray, num_ids: int, policy: IdPolicy) -> None:
    if fault := _find_bad_offset(offsets, num_ids):
        raise error(fault, policy.table_name, policy.num_rows)


def find_fault(ids: np.ndarray, offsets: np.ndarray | None, policy: IdPolicy) -> Fault | None:
    """The first bad offset, or else the first bad id, of flat `ids`."""
    in_use = ids
    if offsets is not None:
        if fault := _find_bad_offset(offsets, ids.size):
            return fault
        in_use = ids[: offsets[-1]]
    if _are_all_rows(in_use, policy.num_rows):
        return None
    bad = (in_use < 0) | (in_use >= policy.num_rows)
    if policy.padding_id is not None:
        bad &= in_use != policy.padding_id
    if not bad.any():
        return None
    at = int(bad.argmax())
    bag = -1 if offsets is None else int(np.searchsorted(offsets, at, side="right")) - 1
    return Fault(FaultKind.ID, at, int(ids[at]), bag, ids.size)


def _are_all_rows(ids: np.ndarray, num_rows: int) -> bool:
    """In one pass, and with no temporary array: as an unsigned number, a negative id is huge."""
    if ids.dtype not in (np.int32, np.int64):
        return False
    largest = ids.view(f"u{ids.dtype.itemsize}").max(initial=0)
    return int(largest) < min(num_rows, np.iinfo(ids.dtype).max)


def write_rows(
    ids: np.ndarray, policy: IdPolicy, first_row: int, out: np.ndarray, were_checked: bool
) -> None:
    """Writes each id's row, counted from `first_row`, or NO_ROW. It reports nothing.

    If the ids `were_checked`, each one that matters is known to be a row or the padding id.
    """
    if ids.dtype != np.int32:  # An addition that casts is slower than a cast and an addition.
        np.copyto(out, ids, casting="unsafe")
    np.add(ids if ids.dtype == np.int32 else out, np.int32(first_row), out=out)
    if not were_checked and not _are_all_rows(ids, policy.num_rows):
        np.putmask(out, (ids < 0) | (ids >= policy.num_rows), NO_ROW)
    if policy.padding_id is not None:
        np.putmask(out, ids == policy.padding_id, NO_ROW)


def check_concrete(ids: np.ndarray, offsets: np.ndarray | None, policy: IdPolicy) -> None:
    """Raises for the first bad offset or id. Without offsets, `ids` may have any shape."""
    fault = find_fault(ids.reshape(-1), offsets, policy)
    if fault is None:
        return
    where = None
    if offsets is None:
        index = ", ".join(str(i) for i in np.unravel_index(fault.position, ids.shape))
        where = f"ids[{index}]" if index else "the id"
    raise error(fault, policy.table_name, policy.num_rows, where)


def report(fault: Fault, policy: IdPolicy) -> None:
    """Does what `policy` says about a fault that a running program has met."""
    if policy.out_of_range == "error":
        raise error(fault, policy.table_name, policy.num_rows)
    warn(fault, policy.table_name, policy.num_rows)


def _bad_offsets(xp: Any, offsets: Any, num_ids: int) -> Any:
    later = offsets[1:]
    return xp.concatenate([offsets[:1] != 0, (later < offsets[:-1]) | (later > num_ids)])


def sanitize_offsets(offsets: Any, num_ids: int, xp: Any = jnp) -> Any:
    """int32 offsets in which the bags from the first bad offset on are empty."""
    index = xp.arange(offsets.size, dtype=np.int32)
    good = index < xp.min(xp.where(_bad_offsets(xp, offsets, num_ids), index, offsets.size))
    return xp.where(good, offsets, xp.max(xp.where(good, offsets, 0))).astype(np.int32)


def mask_invalid_ids(xp: Any, ids: Any, offsets: Any, policy: IdPolicy) -> tuple[Any, Any, Any]:
    """Flat ids as int32 rows or NO_ROW, safe offsets, and whether there was a fault."""
    wanted, faulty = xp.ones(ids.shape, bool), False
    if offsets is not None:
        faulty = xp.any(_bad_offsets(xp, offsets, ids.size))
        offsets = sanitize_offsets(offsets, ids.size, xp)
        wanted = xp.arange(ids.size, dtype=np.int32) < offsets[-1]
    if policy.padding_id is not None:
        wanted &= ids != policy.padding_id
    in_range = (ids >= 0) & (ids < policy.num_rows)
    rows = xp.where(wanted & in_range, ids, NO_ROW).astype(np.int32)
    return rows, offsets, faulty | xp.any(wanted & ~in_range)


def sanitize_ids(ids: Array, offsets: Array | None, policy: IdPolicy) -> tuple[Array, Array | None]:
    """Traced ids as int32 rows or NO_ROW, with safe offsets. Faults go where `policy` says."""
    rows, safe_offsets, faulty = mask_invalid_ids(jnp, ids, offsets, policy)
    if policy.out_of_range != "skip":
        rows += report_if(
            faulty, functools.partial(report_first_fault, policy), ids, offsets,
            fails=policy.out_of_range == "error", records=functools.partial(fault_records, policy),
            summary=f"an id or an offset for {policy.table_name} is out of range.",
        )  # fmt: skip
    return rows, safe_offsets


def screen_offsets(offsets: Array, num_ids: int, policy: IdPolicy) -> Array:
    """`sanitize_ids` of offsets alone. Row 0 must be a row of the `policy`."""
    zeros, safe = sanitize_ids(jnp.zeros(num_ids, np.int32), offsets, policy)
    assert safe is not None
    return safe + jnp.minimum(zeros[0] + 1, 0)  # The report is made only if its result is used.


def sanitize_each(
    ids: Sequence[Array], offsets: Sequence[Array | None], policies: Sequence[IdPolicy]
) -> list[tuple[Array, Any]]:
    """`sanitize_ids` for several batches, with one report for them all."""
    masked = [mask_invalid_ids(jnp, *own) for own in zip(ids, offsets, policies, strict=True)]
    reported = [i for i, policy in enumerate(policies) if policy.out_of_range != "skip"]
    if not reported:
        return [(rows, safe) for rows, safe, _ in masked]

    def report_each(arrays: list) -> None:
        for i, own in zip(reported, arrays, strict=True):
            report_first_fault(policies[i], *own)

    def records(arrays: list) -> list[FaultRecord]:
        each = zip(reported, arrays, strict=True)
        return [record for i, own in each for record in fault_records(policies[i], *own)]

    zero = report_if(
        functools.reduce(jnp.logical_or, (masked[i][2] for i in reported)),
        report_each,
        [(ids[i], offsets[i]) for i in reported],
        fails=any(policy.out_of_range == "error" for policy in policies),
        records=records,
        summary="an id or an offset for one of a collection's tables is out of range.",
    )
    return [(rows + zero, safe) for rows, safe, _ in masked]


def report_first_fault(policy: IdPolicy, ids: np.ndarray, offsets: np.ndarray | None) -> None:
    if fault := find_fault(ids, offsets, policy):
        report(fault, policy)
