"""Says where the rows of a table that is larger than its device's memory are kept."""

import dataclasses
import enum
import math
import operator
import os
from typing import Any, Literal
from urllib.parse import urlsplit

from jembed._kernel_types import MAX_ROWS


class BackendType(enum.IntEnum):
    """What stores an offloaded table. The numbers are FBGEMM's."""

    SSD = 0
    """RocksDB, in a folder."""
    PS = 1
    """A parameter server: Redis or Valkey, alone or as a cluster."""
    DRAM = 2
    """The host's memory."""
    DRAM_SSD = 3
    """The host's memory up to a budget, and RocksDB for the rest."""

    @classmethod
    def from_str(cls, name: str) -> "BackendType":
        """The backend of this name, in any case."""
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


@dataclasses.dataclass(frozen=True, repr=False)
class Offload:
    """Keeps a table in a store, and only a cache of its rows on the device; for `Placement.memory`.

    Tables may share an `Offload`. Each then has its own cache and budget, and a store under its
    name.

    Attributes:
        backend: a `BackendType`, or its name.
        cache_rows: how many rows the device holds. It must be at least the number of distinct keys
            in a batch. By default 2²⁰, or fewer if the table is smaller or those pass 256 MiB.
        dram_bytes: the budget of DRAM_SSD's upper tier; 1 GiB by default.
        path: the folder of SSD and DRAM_SSD. By default a temporary one, which `close` deletes.
        url: PS's server, or any node of its cluster, as in "rediss://user:password@host:6379".
        prefix: what the names of PS's keys start with; "jembed" by default.
        timeout: how many seconds PS waits for an answer; 10 by default.
        policy: which rows leave the cache, approximately: the least recently used ("lru") or the
            least often used ("lfu").
        admit_after: a virtual table gives a key a row once training has seen it this often.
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

    def __post_init__(self) -> None:
        if not isinstance(self.backend, BackendType):
            object.__setattr__(self, "backend", BackendType.from_str(self.backend))
        for field, backends in _USED_BY.items():
            if getattr(self, field) is not None and self.backend not in backends:
                raise ValueError(
                    f"{field} is for {' and '.join(backend.name for backend in backends)}, but the"
                    f" backend is {self.backend.name}. Leave it out, or change the backend."
                )
        self._check_count("admit_after", MAX_ROWS)
        if self.cache_rows is not None:
            self._check_count("cache_rows", MAX_ROWS)
        if self.dram_bytes is not None:
            self._check_count("dram_bytes", 2**63 - 1)
        if self.path is not None:
            object.__setattr__(self, "path", os.path.abspath(os.path.expanduser(self.path)))
        if self.policy not in ("lru", "lfu"):
            raise ValueError(f"policy is {self.policy!r}. Use one of 'lru', 'lfu'.")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout is {self.timeout!r}, but must be a positive number.")
        if self.backend is BackendType.PS and not (
            isinstance(self.url, str) and self.url.startswith(("redis://", "rediss://", "unix://"))
        ):
            raise ValueError(
                "the PS backend needs a url that starts with redis://, rediss:// (TLS) or unix://,"
                ' as in Offload("ps", url="redis://host:6379").'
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
                shown = without_secrets(value) if field.name == "url" else value
                given.append(f"{field.name}={shown!r}")
        return f"Offload({', '.join(given)})"


def without_secrets(url: str) -> str:
    """A password may stand before the host or in the query."""
    scheme, _, rest = url.partition("://")
    parts = urlsplit(f"//{rest.rpartition('@')[2]}")
    return f"{scheme}://{parts.netloc}{parts.path}"
