"""Where a table lives, and which kernels serve it."""

import dataclasses
import enum
import operator
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from jembed._core._offload_options import BackendType, Offload
from jembed._core._values import value_of
from jembed._kernels import _implementations
from jembed._kernels._implementations import PLATFORMS_OF, Implementation
from jembed.sharding._mapping import AnyMesh, mesh_of
from jembed.sharding._schemes import Replicated, RowWise, Scheme
from jembed.sharding._sharded_table import from_scheme, is_sharded

MEMORIES: list[str] = []
"""The kinds of table that `memory` may name. Each adds itself."""


@dataclasses.dataclass(frozen=True)
class Placement:
    """Says where a table lives, and which kernels serve it.

    Any argument may be left out, and `resolve` shows what the others then imply. The arguments are
    kept as attributes.

    Args:
        device: A platform's name, such as "cpu" or "gpu", a `jax.Device` or a mesh. The table is
            made there, and JAX then runs whatever uses it there.
        implementation: "native", "pallas" or "xla". Defaults to the fastest on the device. One that
            is named here is never replaced by another.
        memory: Where the rows are kept: "device", which is the default, "pinned_host", or an
            `Offload`. A `BackendType` or its name stands for an `Offload` with the default
            settings.
        sharding: A scheme of `jembed.sharding`, which shards the table over the mesh.
        cache_rows: For "pinned_host". With it, a GPU's kernels read and write only the rows that a
            batch touches, and keep this many of the last trained ones on each device. It may be 0.
            Without it, the whole table is copied to the device for each program. A sharded table
            needs `RowWise`.

    Raises:
        ValueError: If `implementation` or `memory` is unknown, `sharding` comes with a single
            device, or `cache_rows` is negative or comes with another `memory` or scheme.
        TypeError: If `device` or `sharding` is of another type.

    Examples:
        >>> import jembed
        >>> placement = jembed.Placement(device="cpu", memory="dram")
        >>> placement.memory
        Offload('dram')
    """

    device: Any = None
    implementation: Implementation | None = None
    memory: str | BackendType | Offload | None = None
    sharding: Scheme | None = None
    cache_rows: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _implementations.check_name(self.implementation)
        if self.device is not None and not isinstance(self.device, str | jax.Device | AnyMesh):
            raise TypeError(
                f"device is {self.device!r}. Give a platform's name, a jax.Device or a mesh."
            )
        object.__setattr__(self, "memory", _as_memory(self.memory))
        if self.sharding is not None and not isinstance(self.sharding, Scheme):
            raise TypeError(
                f"sharding is {self.sharding!r}, but must be a scheme, such as"
                ' jembed.sharding.RowWise("x").'
            )
        if self.sharding is not None and isinstance(self.device, jax.Device):
            raise ValueError(
                f"sharding={self.sharding} needs a mesh, but device={self.device!r} is one device."
                " Give a mesh, or leave device out for the current one."
            )
        if getattr(self.memory, "index", None) == "device" and scheme_of(self) is not None:
            raise ValueError('index="device" is for a table on one device. Leave it out.')
        if self.cache_rows is not None:
            self._check_cache_rows(self.cache_rows)

    def _check_cache_rows(self, count: Any) -> None:
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 0:
            raise ValueError(f"cache_rows is {count!r}, but must be an integer of 0 or more.")
        object.__setattr__(self, "cache_rows", operator.index(count))
        if self.memory != "pinned_host":
            raise ValueError(
                f'cache_rows is for memory="pinned_host", but memory is {self.memory!r}. An Offload'
                ' has its own, as in Offload("dram", cache_rows=...).'
            )
        if not isinstance(scheme_of(self), RowWise | None):
            raise ValueError(
                "cache_rows is for a table on one device, or one that is sharded by RowWise. For"
                ' another scheme, use memory=Offload("dram", cache_rows=...).'
            )

    def resolve(self) -> "Placement":
        """Fills in the device, the implementation and the sharding that the given fields imply.

        A device implies the fastest implementation that can run on it. An implementation implies
        the default device if it runs there, and otherwise the first device of its own platform. A
        sharding implies the current mesh, and a mesh implies `Replicated`.

        Returns:
            A `Placement` with a `jax.Device` or a mesh, and an implementation. For an
            `AbstractMesh`, whose devices are unknown, the implementation stays as it was given.

        Raises:
            ValueError: If the fields contradict each other, or there is no such device or mesh.

        Examples:
            >>> import jembed
            >>> jembed.Placement(implementation="native").resolve().device.platform
            'cpu'
        """
        # A contradiction is one on every machine, so it comes before "this machine has no GPU".
        if isinstance(self.device, str):
            self._check_fits(self.device.lower())
        scheme = scheme_of(self)
        device = self._find_device() if scheme is None else mesh_for(self, "the table")
        if isinstance(device, AbstractMesh):  # Its devices are known only when it is compiled for.
            return dataclasses.replace(self, device=device, sharding=scheme)
        platform = _implementations.platform_of(
            device if scheme is None else device.devices.flat[0]
        )
        self._check_fits(platform)
        implementation = self.implementation or _implementations.fastest_usable(platform)
        return dataclasses.replace(
            self, device=device, implementation=implementation, sharding=scheme
        )

    def _runs_on(self, platform: str) -> bool:
        platforms = PLATFORMS_OF.get(self.implementation)  # type: ignore[arg-type]
        return platforms is None or {"gpu": "cuda"}.get(platform, platform) in platforms

    def _check_fits(self, platform: str) -> None:
        if not self._runs_on(platform):
            raise ValueError(
                f"implementation={self.implementation!r} cannot run on device={self.device!r}."
                " Leave one of the two out, and the other implies it."
            )

    def _find_device(self) -> Any:
        if isinstance(self.device, jax.Device):
            return self.device
        name = self.device
        if name is None:
            default = jax.default_device.value
            if not isinstance(default, jax.Device):
                default = jax.local_devices(backend=default)[0]
            if self._runs_on(_implementations.platform_of(default)):
                return default
            name = "cpu"
        try:
            return jax.local_devices(backend=name.lower())[0]
        except RuntimeError as error:
            here = ", ".join(sorted({jax.default_backend(), "cpu"}))
            raise ValueError(f"device is {name!r}, but JAX has only these here: {here}.") from error


def _as_memory(memory: Any) -> str | Offload | None:
    if memory is None or isinstance(memory, Offload) or memory in MEMORIES:
        return memory
    if isinstance(memory, enum.Enum) or str(memory).upper() in BackendType.__members__:
        return Offload(memory)
    backends = ", ".join(repr(name.lower()) for name in BackendType.__members__)
    raise ValueError(
        f"memory is {memory!r}. Use {', '.join(map(repr, MEMORIES))}, a jembed.Offload, or one of"
        f" the backends {backends}."
    )


def offload_of(placement: Placement | None) -> Offload | None:
    return placement.memory if placement and isinstance(placement.memory, Offload) else None


def kind_named_by(placement: Placement | None, table_name: str) -> str:
    if placement is None or placement.memory is None:
        return "device"
    if isinstance(placement.memory, Offload):
        return "offloaded"
    if placement.cache_rows is None:
        return str(placement.memory)
    resolved = placement.resolve()
    device = (
        resolved.device.devices.flat[0] if isinstance(resolved.device, Mesh) else resolved.device
    )
    if isinstance(device, AbstractMesh):  # Under jit, a mesh does not tell its devices.
        device = jax.local_devices()[0]
        resolved = Placement(device, placement.implementation).resolve()
    if resolved.implementation == "pallas":
        return "pinned_with_cache"
    if device.platform == "cpu":
        return "device"  # A CPU's own kernels reach all of the host's memory.
    raise ValueError(
        f"{table_name} has cache_rows, which needs the Pallas kernels, but would run on"
        f' {resolved.implementation!r}. Leave cache_rows out, or use memory="dram".'
    )


def check_resident(placement: Placement | None, table_name: str) -> None:
    if placement is not None and placement.memory not in (None, "device"):
        raise ValueError(
            f"{table_name} has memory={placement.memory!r}, but only jembed's NNX modules can keep"
            " a table there. Use one of those, or leave `memory` out."
        )


def scheme_of(placement: Placement | None) -> Scheme | None:
    """None for a table on one device."""
    if placement is None:
        return None
    return placement.sharding or (Replicated() if isinstance(placement.device, AnyMesh) else None)


def mesh_for(placement: Placement, table_name: str, *arrays: Any) -> Any:
    """The mesh of a sharded table: the given one, the current one, or else that of `arrays`."""
    if isinstance(placement.device, AnyMesh):
        return placement.device
    try:
        mesh: Any = jax.sharding.get_mesh()
    except ValueError:  # It is not known under jit.
        mesh = None
    mesh = mesh_of(arrays) if mesh is None or mesh.empty else mesh
    if mesh is None:
        raise ValueError(
            f"{table_name} is sharded {placement.sharding}, but there is no mesh. Make it under"
            " jax.set_mesh(mesh), or pass Placement(device=mesh, ...)."
        )
    if isinstance(mesh, Mesh) and placement.device is not None:
        platform = mesh.devices.flat[0].platform
        if {"cuda": "gpu", "rocm": "gpu"}.get(name := placement.device.lower(), name) != platform:
            raise ValueError(
                f"{table_name} has device={placement.device!r} and sharding={placement.sharding},"
                f" but the current mesh is of {platform} devices. Leave device out."
            )
    return mesh


def device_for(placement: Placement | None) -> Any:
    """The device to commit a new table to, or None to leave it to JAX as `nnx.Embed` does."""
    if placement is None:
        return None
    device = placement.resolve().device
    return None if placement.device is None and device == Placement().resolve().device else device


def implementation_for(placement: Placement | None) -> Implementation | None:
    """Only one that was asked for by name, so that an export can still choose XLA."""
    return None if placement is None else placement.implementation


def chosen(
    placement: Placement | None, implementation: Implementation | None
) -> Implementation | None:
    """For a function that takes both arguments."""
    other = implementation_for(placement)
    if implementation and other and implementation != other:
        raise ValueError(
            f"implementation is {implementation!r}, but the placement's is {other!r}. Give one."
        )
    return implementation or other


def placed(table: Any, placement: Placement | None, table_name: str) -> Any:
    """A function's matrix, as a `ShardedTable` if `placement` says that it is sharded."""
    check_resident(placement, table_name)
    if placement is None or is_sharded(table) or (scheme := scheme_of(placement)) is None:
        return table
    return from_scheme(table, scheme, mesh_for(placement, table_name, table), table_name)


def check_matches(table: Any, placement: Placement | None, table_name: str) -> None:
    """A module's parameter must not have been replaced by a plain array, or cut in another way."""
    value_of(table).validate(scheme_of(placement), table_name)
