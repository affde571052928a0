"""The planner's result."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jembed._pickled import pickled
from jembed._tables._placement import Placement, offload_of
from jembed._tables._table import Table
from jembed.sharding._schemes import TableWise


@pickled
class Share(NamedTuple):
    """What one stack of tables takes of each device."""

    names: tuple[str, ...]
    width: int
    memory_bytes: int
    traffic_bytes: int


@pickled
class Plan(dict[str, Placement]):
    """The result of `jembed.sharding.plan`: a dict with a `Placement` for each table's name.

    All the devices hold and send equally much. Print the plan to see a table of both.

    Attributes:
        memory_bytes: The bytes of the rows, their padding and their optimizer state on each device.
        traffic_bytes: The bytes in each device's collectives for these tables, in one training
            step.
        excess_bytes: By how much each device was too full, so that tables were offloaded or caches
            made smaller, or else 0.

    Examples:
        >>> import jembed, jax
        >>> tables = {"user": jembed.Table(10**8, 64), "country": jembed.Table(200, 64)}
        >>> plan = jembed.sharding.plan(
        ...     tables,
        ...     jax.sharding.AbstractMesh((16,), ("x",)),
        ...     ids_per_batch=65_536,
        ...     sparse=jembed.optim.rowwise_adagrad(0.05),
        ...     memory_bytes=40e9,
        ... )
        >>> round(plan.memory_bytes / 1e9, 1), plan.excess_bytes
        (1.6, 0.0)
    """

    def __init__(
        self,
        placements: Mapping[str, Placement],
        shares: Sequence[Share],
        num_devices: int,
        limit: float,
    ) -> None:
        super().__init__(placements)
        self._shares, self._num_devices, self._limit = shares, num_devices, limit
        self.memory_bytes = sum(share.memory_bytes for share in shares)
        self.traffic_bytes = sum(share.traffic_bytes for share in shares)
        self.excess_bytes = 0.0

    def apply(self, tables: Mapping[str, Table]) -> dict[str, Table]:
        """Gives tables the placements of this plan.

        Args:
            tables: A `Table` for each name, as they were passed to `plan`.

        Returns:
            A dict of new `Table`s by name, to pass to `EmbeddingCollection`.

        Raises:
            KeyError: If a table is not in the plan.

        Examples:
            >>> import jembed, jax
            >>> tables = {"user": jembed.Table(10**8, 64), "country": jembed.Table(200, 64)}
            >>> plan = jembed.sharding.plan(
            ...     tables,
            ...     jax.sharding.AbstractMesh((16,), ("x",)),
            ...     ids_per_batch=65_536,
            ...     sparse=jembed.optim.rowwise_adagrad(0.05),
            ...     memory_bytes=40e9,
            ... )
            >>> plan.apply(tables)["user"].placement.sharding
            RowWise('x')
        """
        return {name: dataclasses.replace(t, placement=self[name]) for name, t in tables.items()}

    def __str__(self) -> str:
        rows = [("Placement", "Width", "Memory", "Traffic", "Tables")]
        for names, width, *sizes in self._shares:
            scheme = self[names[0]].sharding
            label = f"TableWise({scheme.axis!r}, ...)" if isinstance(scheme, TableWise) else scheme
            if offload := offload_of(self[names[0]]):
                label = f"{label}, cache of {offload.backend.name}"  # type: ignore[assignment]
            listed = f"{len(names):,}: " + textwrap.shorten(
                ", ".join(names), 44, placeholder=" ..."
            )
            rows.append((str(label), str(width), *map(show_bytes, sizes), listed))  # type: ignore[arg-type]
        totals = show_bytes(self.memory_bytes), show_bytes(self.traffic_bytes)
        used = f"{self.memory_bytes / self._limit:.0%} of {show_bytes(self._limit)}"
        rows.append((f"Each of {self._num_devices:,} devices", "", *totals, used))
        first, *middle = (max(len(row[column]) for row in rows) for column in range(4))
        table = "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, numbers, middle), last])
            for name, *numbers, last in rows
        )
        excess = f"\nBefore this offloading, each would need {show_bytes(self.excess_bytes)} more."
        return table + excess * (self.excess_bytes > 0)


def show_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.2f} {unit}"
    return f"{count:.0f} B"
