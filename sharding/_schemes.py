"""The ways in which a table can be cut."""

import dataclasses
import math
import operator
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Axes = tuple[str, ...]
Axis = str | Axes
Exchange = Literal["gather", "all_to_all"]

DEFAULT_SLACK = 1.5


class Transport(NamedTuple):
    """How rows and their gradients travel; see `RowWise`."""

    exchange: Exchange | None = None
    slack: float = DEFAULT_SLACK
    wire_dtype: np.dtype | None = None


class Scheme:
    """What all the schemes have."""

    def __post_init__(self) -> None:
        axes = self._rows + self._columns
        if len(set(axes)) < len(axes):
            raise ValueError(f"{self} names an axis twice. Use each mesh axis once.")
        exchange, slack, wire_dtype = self._transport
        if exchange not in ("gather", "all_to_all", None):
            raise ValueError(f"exchange is {exchange!r}. Use 'gather', 'all_to_all' or None.")
        if not 0 < slack < math.inf:
            raise ValueError(f"slack is {slack!r}, but must be a positive number.")
        if wire_dtype is not None and not jnp.issubdtype(wire_dtype, jnp.floating):
            raise TypeError(f"wire_dtype must be a float type, not {wire_dtype}.")

    def __repr__(self) -> str:
        given = [
            f"{field.name}=" * (field.kw_only is True) + _show(getattr(self, field.name))
            for field in dataclasses.fields(self)  # type: ignore[arg-type]
            if getattr(self, field.name) != field.default
        ]
        return f"{type(self).__name__}({', '.join(given)})"

    @property
    def _rows(self) -> Axes:
        return ()

    @property
    def _columns(self) -> Axes:
        return ()

    @property
    def _transport(self) -> Transport:
        wire_dtype = getattr(self, "wire_dtype", None)
        return Transport(
            getattr(self, "exchange", None),
            getattr(self, "slack", DEFAULT_SLACK),
            None if wire_dtype is None else np.dtype(wire_dtype),
        )


def row_axes(scheme: Scheme) -> Axes:
    return scheme._rows


def column_axes(scheme: Scheme) -> Axes:
    return scheme._columns


def transport_of(scheme: Scheme) -> Transport:
    return scheme._transport


def _show(value: Any) -> str:
    return np.dtype(value).name if isinstance(value, type | np.dtype) else repr(value)


def as_axes(axis: Any) -> Axes:
    axes = axis if isinstance(axis, tuple) else (axis,)
    if not axes or not all(isinstance(name, str) for name in axes):
        raise TypeError(f"the axis is {axis!r}, but must be a mesh axis's name or a tuple of them.")
    return axes


@dataclasses.dataclass(frozen=True, repr=False)
class Replicated(Scheme):
    """Every device has the whole table. Gradients travel sparse or dense, whichever is smaller."""


@dataclasses.dataclass(frozen=True, repr=False)
class RowWise(Scheme):
    """Each device along `axis` has some of the rows.

    Attributes:
        axis: a mesh axis, or a tuple of them.
        contiguous: gives each device a block of consecutive rows, which suits tied output weights.
            By default the rows are dealt out in turn, which spreads ids sorted by frequency.
        exchange: "gather" shows every device all the ids, and it returns its share of each bag.
            "all_to_all" sends each distinct id to its owner alone, who returns the row. By default
            each lookup and each gradient takes the one that moves fewer bytes.
        slack: a round of "all_to_all" has room for this many times a device's ids. What does not
            fit goes in further rounds, so nothing is dropped. Lower it if most ids are repeats.
        wire_dtype: the dtype in which rows and gradients travel, such as bfloat16.
    """

    axis: Axis
    _: dataclasses.KW_ONLY
    contiguous: bool = False
    exchange: Exchange | None = None
    slack: float = DEFAULT_SLACK
    wire_dtype: DTypeLike | None = None

    @property
    def _rows(self) -> Axes:
        return as_axes(self.axis)


@dataclasses.dataclass(frozen=True, repr=False)
class ColumnWise(Scheme):
    """Each device along `axis` has an equal part of every row."""

    axis: Axis
    _: dataclasses.KW_ONLY
    wire_dtype: DTypeLike | None = None

    @property
    def _columns(self) -> Axes:
        return as_axes(self.axis)


@dataclasses.dataclass(frozen=True, repr=False)
class Grid(Scheme):
    """`RowWise` along `row_axis` and `ColumnWise` along `column_axis`."""

    row_axis: Axis
    column_axis: Axis
    _: dataclasses.KW_ONLY
    contiguous: bool = False
    exchange: Exchange | None = None
    slack: float = DEFAULT_SLACK
    wire_dtype: DTypeLike | None = None

    @property
    def _rows(self) -> Axes:
        return as_axes(self.row_axis)

    @property
    def _columns(self) -> Axes:
        return as_axes(self.column_axis)


@dataclasses.dataclass(frozen=True, repr=False)
class TableWise(Scheme):
    """A collection's table lies whole on the device at `index` along `axis`.

    Every device along the axis holds as many rows as the fullest, so spread such tables evenly.
    """

    axis: Axis
    index: int
    _: dataclasses.KW_ONLY
    wire_dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "index", operator.index(self.index))

    @property
    def _rows(self) -> Axes:
        return as_axes(self.axis)
