"""What every implementation of the row operations takes and returns."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jembed._pickled import pickled

OutOfRange = Literal["warn", "skip", "error"]
Reduction = Literal["sum", "max", "mean", "sqrtn"]
AVERAGES = ("mean", "sqrtn")

GROUP = 32
"""How many float8 codes share a scale."""
NO_ROW = -1
"""Stands for an id that takes no part: padding, spare capacity or a bad id."""

MAX_ROWS = 2**31 - 1
"""Kernels number rows and ids in int32. Addresses are computed in 64 bits."""

KERNEL_DTYPES = (np.dtype(jnp.float32), np.dtype(jnp.bfloat16), np.dtype(jnp.float16))


def sum_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which rows of `dtype` are added up."""
    return np.dtype(np.float64 if np.dtype(dtype) == np.float64 else np.float32)


@pickled
@dataclasses.dataclass(frozen=True)
class IdPolicy:
    """Which ids name a row, and what happens to the others."""

    num_rows: int
    padding_id: int | None = None
    out_of_range: OutOfRange = "skip"
    table_name: str = "the table"


@pickled
@dataclasses.dataclass(frozen=True)
class Codec:
    """The layout of a quantized row, as uint8: `width` codes, and then what scales them.

    Integer codes are PyTorch's fused rows, whose value is `scale * code + bias`. With 8 bits, the
    scale and the bias are float32. With 4 they are float16, an even column is a byte's low half,
    and an odd width leaves half a byte at zero.

    Float codes are float8_e4m3fn. As in MXFP8, each GROUP of them has a byte, and a value is
    `code * 2**(byte - 127)`. Zeros pad those bytes to whole words, so that rows stay aligned.
    """

    bits: int
    width: int
    is_float: bool = False

    def __post_init__(self) -> None:
        if self.bits not in ((8,) if self.is_float else (4, 8)) or self.width < 1:
            raise ValueError(f"{self} needs 8 bits, or 4 for integers, and a width of 1 or more.")

    @classmethod
    def of(cls, precision: str, width: int) -> "Codec | None":
        """None for a precision of plain floats."""
        bits = {"int8": 8, "int4": 4, "float8": 8}.get(precision)
        return None if bits is None else cls(bits, width, precision == "float8")

    @property
    def precision(self) -> str:
        return f"{'float' if self.is_float else 'int'}{self.bits}"

    @property
    def scale_dtype(self) -> np.dtype:
        """Of the scale and the bias of integer codes."""
        return np.dtype(np.float32 if self.bits == 8 else np.float16)

    @property
    def num_groups(self) -> int:
        return -(-self.width // GROUP)

    @property
    def code_bytes(self) -> int:
        return (self.width * self.bits + 7) // 8

    @property
    def row_bytes(self) -> int:
        ends = -(-self.num_groups // 4) * 4 if self.is_float else 2 * self.scale_dtype.itemsize
        return self.code_bytes + ends

    def part(self, count: int) -> "Codec":
        """That of each device's part, if `count` of them share the columns."""
        width = self.width // count
        if self.is_float and count > 1 and self.width > GROUP and width % GROUP and GROUP % width:
            raise ValueError(
                f"float8 rows have a scale for each {GROUP} columns, so {self.width:,} columns"
                f" cannot be cut into {count} parts of {width:,}. Shard the rows, or use int8."
            )
        return dataclasses.replace(self, width=width)

    def check(self, packed: Array | np.ndarray) -> None:
        if packed.dtype != np.uint8 or packed.shape[-1:] != (self.row_bytes,):
            raise ValueError(
                f"{self.precision} rows of width {self.width:,} are uint8 [..., {self.row_bytes}],"
                f" but these are {packed.dtype} {list(packed.shape)}."
            )


class Pooled(NamedTuple):
    """The result of pooling B bags of rows of width D."""

    values: Array
    """[B, D]; zero for a bag with no rows."""
    counts: Array
    """int32 [B]: how many rows went into each bag."""
    argmax: Array | None
    """int32 [B, D], for max alone: the position in `ids` of the first largest value, or -1."""
    scales: Array | None = None
    """[B], for a weighted average: the power of two by which each bag's weights were divided."""
    totals: Array | None = None
    """[B], beside `scales`: the sum of those weights, or of their squares."""


class Buckets(NamedTuple):
    """N rows, dealt to their owners. Each owner's bucket has slots for its first distinct rows."""

    places: Array
    """int32 [owners × size]: each slot's row, counted from its owner's first, or NO_ROW."""
    left_out: Array
    """int32 [owners]: the first place that found no slot, or else an owner's number of rows."""
    slots: Array
    """int32 [N]: each row's slot, or NO_ROW."""
    order: Array
    """int32 [N]: the positions of the rows, sorted by row."""
    offsets: Array
    """int32 [owners × size + 1]: each slot's part of `order`, with any rows left out after it."""


class Entries(NamedTuple):
    """A table's gradient in factored form, with N entries and M rows of values.

    Entry p adds `weights[p] * values[sources[p]]` to row `targets[p]`. With `argmax` it adds
    only the columns where `argmax[sources[p]] == p`. An entry whose target or source is out of
    range takes no part.
    """

    targets: Array  # int32 [N]
    sources: Array  # int32 [N]
    values: Array  # [M, D], of any table dtype
    weights: Array | None = None  # [N], of the sum's dtype
    argmax: Array | None = None  # int32 [M, D]


@pickled
class Window(NamedTuple):
    """Consecutive rows of an array: one table, or several, of those that it stacks."""

    first_row: int
    num_rows: int


RowState = tuple[Array, ...]
Scalars = Mapping[str, Array]
RowMean = Callable[[Array], Array]
RowStep = Callable[[Array, Array, RowState, Scalars, RowMean], tuple[Array, RowState]]


@pickled
@dataclasses.dataclass(frozen=True)
class RowRule:
    """An optimizer's arithmetic: `step(row, grad, slots, scalars, row_mean) -> (row, slots)`.

    A slot is a row's share of the optimizer's state, stored as [V, D] or as [V]. `step` is
    element-wise, apart from `row_mean`, whose result broadcasts against a row as a [V] slot does.
    So it cannot tell how many rows it is given, or whether they are padded.
    """

    step: RowStep
    fused_name: str | None = None
    """The name under which the native kernels have the same arithmetic, if they do."""
    mean_axes: tuple[str, ...] = ()
    """Inside a shard_map: the axes along which `row_mean` finds the rest of each row.

    The devices along them have the same targets.
    """

    def count_means(self, num_slots: int, scalars: Scalars) -> int:
        """How often `step` calls `row_mean`."""
        calls = []

        def row_mean(values: Array) -> Array:
            calls.append(values)
            return values

        def probe(row: Array, scalars: Scalars) -> None:
            self.step(row, row, (row,) * num_slots, scalars, row_mean)

        dtype = next((scalar.dtype for scalar in scalars.values()), np.float32)
        jax.eval_shape(probe, jax.ShapeDtypeStruct((), dtype), scalars)
        return len(calls)


ASSIGN = RowRule(lambda row, grad, slots, *_: (grad, slots))
"""Sets distinct targets, each to its own row of the values, bit for bit and in any dtype."""


class Kernels(Protocol):
    """The row operations. No array that they are given is empty."""

    def pool(
        self,
        table: Array,
        ids: Array,
        offsets: Array | None,
        weights: Array | None,
        *,
        policy: IdPolicy,
        reduction: Reduction,
        dtype: np.dtype,
        codec: Codec | None = None,
        features: int = 1,
        bag_size: int | None = None,
    ) -> Pooled:
        """Reduces each bag's rows. Without offsets it copies one row for each id, unweighted.

        With a `codec`, the table is uint8 [V, row_bytes]. Rows are decoded to float32 as they are
        read, and the weights are float32. If the bags are the batches of several `features`, the
        results are in the order of `_entries.interleave_features`. A `bag_size` promises that the
        offsets are its multiples, up to the number of ids, so that they need not be read.
        """

    def gather_each(
        self, tables: Sequence[Array], ids: Sequence[Array], *, policies: Sequence[IdPolicy]
    ) -> list[Array]:
        """`pool` without offsets, for each of several tables."""

    def locate(
        self, ids: Array, offsets: Array | None, *, policy: IdPolicy, bag_size: int | None = None
    ) -> tuple[Array, Array]:
        """Each id's row, or NO_ROW, and its bag, which is only meaningful beside a row."""

    def join(
        self,
        ids: Sequence[Array],
        offsets: Sequence[Array | None],
        *,
        policies: Sequence[IdPolicy],
        first_rows: Sequence[int],
    ) -> tuple[Array, Array]:
        """Several features as one batch: rows of their stack or NO_ROW, and safe offsets.

        Ids of two axes have a bag in each row, and any offsets only say which ids are spare. A
        feature's spare ids become part of its last bag. A feature may be empty.
        """

    def sort(self, keys: Array) -> tuple[Array, Array]:
        """Integers in ascending order, and where each one was. Equal ones keep their order."""

    def deal(self, rows: Array, *, num_owners: int, rows_each: int, bucket_size: int) -> Buckets:
        """Buckets for owners of consecutive rows. Other numbers take no part."""

    def dots(
        self, table: Array, rows: Array, by_bag: Array, bags: Array, argmax: Array | None
    ) -> Array:
        """Each `table[rows[p]] @ by_bag[bags[p]]`, in `by_bag`'s dtype, which is that of sums.

        It is 0 where either is out of range. With `argmax`, only the columns that p won count.
        """

    def coalesce(self, entries: Entries, *, num_rows: int) -> tuple[Array, Array]:
        """The distinct targets in ascending order and their sums, padded with NO_ROW and zeros.

        Both have `min(N, num_rows)` rows.
        """

    def scatter(self, entries: Entries, *, num_rows: int, dtype: np.dtype) -> Array:
        """The dense [num_rows, D] array that `entries` stand for."""

    def update(
        self,
        table: Array,
        slots: RowState,
        entries: Entries,
        scalars: Scalars,
        seed: Array | None,
        *,
        rule: RowRule,
        window: Window,
        tags: Array | None = None,
    ) -> tuple[Array, RowState]:
        """Applies `rule` once to each distinct target, in place.

        The targets and the slots count from the first row of the table's `window`, and end with it.
        The table may have any rank, and is seen as rows of the entries' width.
        With a uint32 `seed`, the rows of a 16-bit table are rounded stochastically. A row's noise
        follows from its number in the window, or else from its entry in the uint32 `tags`, which
        has one for each row of the window.
        """
