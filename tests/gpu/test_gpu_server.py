"""Compiles an export that a CPU has made for the H100, with its rows on the card and on the host.

The test runs this file as a script, which does the compiling.
"""

import re
import tempfile
from pathlib import Path
from unittest import mock

import jax
import pytest
from flax import nnx

import jembed
from jembed._serving import _programs
from jembed._serving._request_sizes import Requests
from jembed._serving._stacks import spans_of
from jembed.storage import _exports
from jembed.storage.checkpoints import _manifest
from tests.gpu import absent_gpu

NUM_ROWS, WIDTH = 10**9, 128


def compile_server(folder, memory_kind):
    """As if deltas had made the table far larger than a card."""
    manifest = _manifest.read(folder)
    module = _exports.read_programs(folder / "save-1", manifest)["cuda"]
    requests, (entry,) = Requests(manifest.program), manifest.program["stacks"]
    size = NUM_ROWS // (1 if memory_kind == "pinned_host" else 100)
    rows, *index = spans_of(entry | {"shape": (size, entry["shape"][1])})
    on_device = jax.sharding.make_single_device_sharding(jax.devices()[0])
    padded = tuple(4096 if "capacity" in symbol else 64 for symbol in requests.symbols)
    return absent_gpu.compile_with_host_memory(
        _programs.traced(module, requests, padded),
        requests.words_type(padded, on_device),
        rows.kind.update(sharding=on_device.with_memory_kind(memory_kind)),
        *(span.kind.update(sharding=on_device) for span in index),
    )


def compile_all():
    placement, programs = jembed.Placement(memory="dram"), {}
    model = jembed.EmbeddingBag(None, WIDTH, placement=placement, rngs=nnx.Rngs(0))
    search = lambda model, keys: model.top_k(model(keys), 5)[0]
    cases = {"float32": type(model).__call__, "float8": type(model).__call__, "bfloat16": search}
    for dtype, function in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            jembed.export(
                folder, function, model, jembed.Keys([1, 2], [0, 2]), dtype=dtype, pad=False
            )
            with (
                absent_gpu.as_if_present(),
                mock.patch.object(jax, "default_backend", return_value="gpu"),
            ):
                for kind in ("pinned_host", "device") if dtype == "float32" else ("pinned_host",):
                    programs[f"{dtype} {kind}"] = compile_server(Path(folder), kind)
    return programs


@pytest.mark.large
def test_a_server_runs_the_gpus_kernels_and_copies_no_table():
    programs = absent_gpu.run_compiler_script(__file__)
    assert len(programs) == 4
    for name, program in programs.items():
        launches = " ".join([*program.launches, *(each for loop in program.loops for each in loop)])
        assert "jembed_pool" in launches and not re.search("callback|copy-start", launches), name
        # A search sorts the keys, which takes a few words for each row. A row has 256 bytes.
        limit = 64 * NUM_ROWS if "bfloat16" in name else 1e6
        assert program.temporary_bytes < limit and program.host_temporary_bytes == 0, name


if __name__ == "__main__":
    absent_gpu.report(compile_all())
