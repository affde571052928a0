"""Fixtures for the tests of offloaded tables, which import the ones that they use."""

import contextlib
import resource
import uuid

import pytest
import redis_servers

import jembed
from jembed.offload import open_tables

BACKENDS = ["dram", "ssd", "dram_ssd", "ps", "cluster"]
LASTING = BACKENDS[1:]


def close_tables_on(servers):
    """Otherwise they would be flushed at exit, when their servers are gone."""
    for table in open_tables():
        if table.options.url in [each.url for each in servers]:
            with contextlib.suppress(jembed.StoreError):
                table.close(flush=False)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with redis_servers.Server(tmp_path_factory.mktemp("server")) as started:
        yield started
        close_tables_on([started])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with redis_servers.cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes
        close_tables_on(nodes)


@pytest.fixture
def offload(request, tmp_path):
    """Makes options for a backend of BACKENDS. Within one test they name the same store."""
    prefix = uuid.uuid4().hex

    def make(backend, **options):
        if backend in ("ssd", "dram_ssd"):
            options = {"path": tmp_path / "store", **options}
        if backend == "dram_ssd":
            options = {"dram_bytes": 20_000, **options}
        if backend in ("ps", "cluster"):
            if "url" not in options:
                started = request.getfixturevalue("server" if backend == "ps" else "cluster")
                options["url"] = (started if backend == "ps" else started[1]).url
            backend, options = "ps", {"prefix": prefix, **options}
        return jembed.Offload(backend, **options)

    return make


@contextlib.contextmanager
def full_disk():
    """No file of this process can grow."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
