"""Opens the store that an `Offload` describes."""

from pathlib import Path
from urllib.parse import quote

from jembed._core._offload_options import BackendType, Offload
from jembed.offload._dram import DramStore, SpillingStore
from jembed.offload._ssd import SsdStore
from jembed.offload._store import CheckManifest, Store

DEFAULT_DRAM_BYTES = 1 << 30
DEFAULT_TIMEOUT = 10.0


def open_store(options: Offload, name: str | None, part: int, check: CheckManifest) -> Store:
    """The store for one process's part of the table `name`."""
    # A name is never trusted as a path, and braces would send a whole table to one node.
    label = "table" if name is None else "table-" + quote(name, safe="")
    label += f"@{part}" if part else ""
    if options.backend is BackendType.DRAM:
        return DramStore()
    if options.backend is BackendType.PS:
        from jembed.offload._ps import PsStore

        prefix = "jembed" if options.prefix is None else options.prefix
        timeout = options.timeout or DEFAULT_TIMEOUT
        assert options.url is not None
        return PsStore(options.url, f"{prefix}:{label}", timeout, check)
    disk = SsdStore(None if options.path is None else Path(options.path, label), check)
    if options.backend is BackendType.SSD:
        return disk
    return SpillingStore(disk, options.dram_bytes or DEFAULT_DRAM_BYTES)
