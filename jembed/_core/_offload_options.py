"""Says where the rows of a table that is larger than its device's memory are kept."""

import dataclasses
import enum
import math
import operator
import os
from typing import Any, Literal
from urllib.parse import SplitResult, urlsplit

from jembed._core._kernel_types import MAX_ROWS
from jembed._system._paths import as_path


class _OthersByName(enum.EnumType):
    def __call__(cls, value: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(value, enum.Enum):
            return cls.from_str(value.name)  # type: ignore[attr-defined]
        return super().__call__(value, *arguments, **options)


class BackendType(enum.IntEnum, metaclass=_OthersByName):
    """The kinds of store that can hold an offloaded table.

    The names are FBGEMM's, but the numbers are not: there, DRAM is 1 and PS is 2. So
    `BackendType(member)` and `Offload(member)` take a member of FBGEMM's enum by its name.

    Attributes:
        SSD: Files in a folder.
        PS: A parameter server: Redis or Valkey, alone or as a cluster. It needs `jembed[ps]`.
        DRAM: The host's memory.
        DRAM_SSD: The host's memory up to a budget, and files for the rest.

    Examples:
        >>> import jembed
        >>> jembed.Offload(jembed.BackendType.DRAM, cache_rows=8)
        Offload('dram', cache_rows=8)
    """

    SSD = 0
    """Files in a folder."""
    PS = 1
    """A parameter server: Redis or Valkey, alone or as a cluster."""
    DRAM = 2
    """The host's memory."""
    DRAM_SSD = 3
    """The host's memory up to a budget, and files for the rest."""

    @classmethod
    def from_str(cls, name: str) -> "BackendType":
        """Finds a backend by its name.

        Args:
            name: "ssd", "ps", "dram" or "dram_ssd", in upper or lower case.

        Returns:
            The `BackendType`.

        Raises:
            ValueError: If there is no backend of that name.

        Examples:
            >>> import jembed
            >>> jembed.BackendType.from_str("dram_ssd")
            <BackendType.DRAM_SSD: 3>
        """
        if not isinstance(name, str) or name.upper() not in cls.__members__:
            choices = ", ".join(repr(member.lower()) for member in cls.__members__)
            raise ValueError(f"there is no backend {name!r}. Use one of {choices}.")
        return cls[name.upper()]


_USED_BY = {
    "dram_bytes": (BackendType.DRAM_SSD,),
    "path": (BackendType.SSD, BackendType.DRAM_SSD),
    "url": (BackendType.PS,),
    "prefix": (BackendType.PS,),
    "timeout": (BackendType.PS,),
}


class _Url(str):
    """Whatever shows a dataclass field by field, or a traceback's variables, uses `repr`."""

    def __repr__(self) -> str:
        return repr(without_secrets(self))

    def __treescope_repr__(self, path: Any, render: Any) -> Any:
        return render(without_secrets(self), path)


@dataclasses.dataclass(frozen=True, repr=False)
class Offload:
    """Keeps a table in a store, with only a cache of its rows on the device.

    Pass it to `Placement` as `memory`, and feed the table through `prefetch`. Tables may share an
    `Offload`. Each then has its own cache and budget, and a store under its own name. The arguments
    are kept as attributes.

    Args:
        backend: A `BackendType`, its name, or the member of FBGEMM's enum that has that name.
        cache_rows: How many rows the device holds, over all the shards. It must be at least the
            number of distinct keys in a batch. Defaults to `2**20`, or fewer if the table is
            smaller or they would take more than 256 MiB. On a CPU, a DRAM table of up to 1 GiB
            gets all its rows by default. A DRAM table whose cache has all its rows is held whole
            and swaps none, unless it is sharded or in a job of several processes.
        dram_bytes: For DRAM_SSD, the budget of the tier in the host's memory. Defaults to 1 GiB.
        path: For SSD and DRAM_SSD, the folder of the stores. Defaults to a temporary folder, which
            `close` deletes.
        url: For PS, the server or any node of its cluster, as in
            `"rediss://user:password@host:6379"`. It starts with `redis://`, `rediss://` for TLS, or
            `unix://`.
        prefix: For PS, what the names of the server's keys start with. Defaults to "jembed".
        timeout: For PS, how many seconds to wait for an answer. Defaults to 10.
        policy: Which rows leave a full cache, approximately: the least recently used ("lru") or the
            least frequently used ("lfu").
        admit_after: For a virtual table, how often training must see a key before the key gets a
            row.
        max_keys: For a virtual table, the most keys that may have a row. When a batch or a `write`
            would pass it, the keys that were seen longest ago are evicted, until a tenth of it is
            free. By default there is no limit.
        index: Where a batch's cached keys are found. "device" is for a GPU: a hash index there
            finds them, and the host looks up only the misses. It has not run on a GPU yet.

    Raises:
        ValueError: If the backend, the policy or the index is unknown, a setting is for another
            backend, a number is not positive, `path` is a URL, or PS has no valid `url`.

    Examples:
        >>> import jembed
        >>> from flax import nnx
        >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
        >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
        >>> embed.write([2**60], [[1.0, 2.0]])
        >>> embed.read([2**60]).tolist()
        [[1.0, 2.0]]
    """

    backend: Any
    _: dataclasses.KW_ONLY
    cache_rows: int | None = None
    dram_bytes: int | None = None
    path: str | os.PathLike | None = None
    url: str | None = None
    prefix: str | None = None
    timeout: float | None = None
    policy: Literal["lru", "lfu"] = "lru"
    admit_after: int = 1
    max_keys: int | None = None
    index: Literal["host", "device"] = "host"

    def __post_init__(self) -> None:
        name = self.backend.name if isinstance(self.backend, enum.Enum) else self.backend
        object.__setattr__(self, "backend", BackendType.from_str(name))
        for field, backends in _USED_BY.items():
            if getattr(self, field) is not None and self.backend not in backends:
                raise ValueError(
                    f"{field} is for {' and '.join(backend.name for backend in backends)}, but the"
                    f" backend is {self.backend.name}. Leave it out, or change the backend."
                )
        self._check_count("admit_after", MAX_ROWS)
        if self.cache_rows is not None:
            self._check_count("cache_rows", MAX_ROWS)
        for field in ("dram_bytes", "max_keys"):
            if getattr(self, field) is not None:
                self._check_count(field, 2**63 - 1)
        if self.path is not None:
            object.__setattr__(self, "path", os.path.abspath(as_path(self.path)))
        if self.policy not in ("lru", "lfu"):
            raise ValueError(f"policy is {self.policy!r}. Use one of 'lru', 'lfu'.")
        if self.index not in ("host", "device"):
            raise ValueError(f"index is {self.index!r}. Use one of 'host', 'device'.")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout is {self.timeout!r}, but must be a positive number.")
        if self.backend is BackendType.PS and not (
            isinstance(self.url, str) and self.url.startswith(("redis://", "rediss://", "unix://"))
        ):
            raise ValueError(
                "the PS backend needs a url that starts with redis://, rediss:// (TLS) or unix://,"
                ' as in Offload("ps", url="redis://host:6379").'
            )
        if self.url is not None:
            object.__setattr__(self, "url", _Url(self.url))
            if _split(self.url) is None:
                raise ValueError(
                    "url has no valid host and port. If its user or password has one of / ? # [ ],"
                    " encode them with urllib.parse.quote(password, safe='')."
                )

    def _check_count(self, field: str, most: int) -> None:
        value = getattr(self, field)
        if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= value <= most:
            raise ValueError(f"{field} is {value!r}, but must be an integer from 1 to {most:,}.")
        object.__setattr__(self, field, operator.index(value))

    def __repr__(self) -> str:
        given = [repr(self.backend.name.lower())]
        for field in dataclasses.fields(self)[1:]:
            if (value := getattr(self, field.name)) != field.default:
                given.append(f"{field.name}={value!r}")
        return f"Offload({', '.join(given)})"


def _split(url: str) -> SplitResult | None:
    """None also if it splits at the wrong place, where a password would pass for the address."""
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018 It raises unless it is a number.
    except ValueError:
        return None
    names = "".join(option.partition("=")[0] for option in parts.query.split("&"))
    path = (
        "" if parts.scheme == "unix" and not parts.hostname and parts.port is None else parts.path
    )
    return None if "@" in path + names + parts.fragment else parts


def without_secrets(url: str) -> str:
    """A password may stand before the host or in the query."""
    if (parts := _split(url)) is None:
        return f"{url.partition('://')[0]}://..."
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
