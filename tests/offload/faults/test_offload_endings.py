"""A table's rows are kept when its program or its `with` block ends, unless that has failed."""

import gc
import subprocess
import sys

import numpy as np
import pytest
from flax import nnx
from offload_support import server  # noqa: F401

import jembed
from jembed import Offload, Placement

from support import script_environment

pytestmark = [pytest.mark.host_only, pytest.mark.filterwarnings("error::jembed.RecoveryWarning")]

PROGRAM = """
import gc, shutil, sys, threading, time
import jembed, optax
from flax import nnx

folder, url, ending = sys.argv[1:]

def table(name, backend="ssd", **options):
    where = {"url": url} if backend == "ps" else {"path": folder}
    placement = jembed.Placement(memory=jembed.Offload(backend, cache_rows=4, **where, **options))
    ones, rngs = nnx.initializers.ones, nnx.Rngs(0)
    made = jembed.Embed(None, 2, embedding_init=ones, placement=placement, name=name, rngs=rngs)
    made.write([1], [[1, 1]])
    made.flush()
    return made

def train(made):
    optimizer = jembed.Optimizer(made, optax.sgd(1), sparse=jembed.optim.sgd(1.0))
    for slots in jembed.prefetch([jembed.Keys([2])], made, optimizer):
        optimizer.update(made, jembed.grad(lambda made: -made(slots).sum())(made))

kept = [table("written"), table("spilling", "dram_ssd", dram_bytes=10**6), table("lost")]
for each in kept:
    each.write([2], [[2, 2]])
train(trained := table("trained"))
train(served := table("served", "ps"))
late = table("late")
train(table("dropped"))
gc.collect()
shutil.rmtree(f"{folder}/table-lost")

def outlive(made):
    threading.main_thread().join()
    made.write([2], [[2, 2]])

threading.Thread(target=outlive, args=[late]).start()
assert ending == "normal"
"""


def table_in(options, name=None):
    return jembed.Embed(None, 2, placement=Placement(memory=options), name=name, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("ending", ["normal", pytest.param("exception", marks=pytest.mark.large)])
def test_the_end_of_a_program(tmp_path, server, ending):
    server.command("FLUSHALL")
    command = [sys.executable, "-c", PROGRAM, tmp_path, server.url, ending]
    program = subprocess.run(command, env=script_environment(), capture_output=True, text=True)
    is_normal = ending == "normal"
    assert (program.returncode == 0) == is_normal, program.stderr
    assert program.stderr.count("has lost its changes") == is_normal, program.stderr
    assert ("table 'lost' has lost its changes" in program.stderr) == is_normal
    for name in ("written", "spilling", "trained", "served", "dropped", "late"):
        options = (
            Offload("ps", url=server.url) if name == "served" else Offload("ssd", path=tmp_path)
        )
        if is_normal:
            table = table_in(options, name)
        else:
            with pytest.warns(jembed.RecoveryWarning, match="flush 1,"):
                table = table_in(options, name)
        with table:
            assert table.read([1, 2])[:, 0].tolist() == [1, 2 * is_normal], name


def collection_in(options):
    tables = dict.fromkeys("ab", jembed.Table(None, 2, placement=Placement(memory=options)))
    return jembed.EmbeddingCollection(tables | {"c": jembed.Table(3, 2)}, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("make", [lambda options: table_in(options, "a"), collection_in])
def test_the_end_of_a_with_block(tmp_path, make):
    def write(module, key):
        getattr(module, "tables", {"a": module})["a"].write([key], [[key, key]])

    options = Offload("ssd", path=tmp_path, cache_rows=4)
    with make(options) as module:
        write(module, 1)
    with pytest.raises(ValueError, match="is closed"):
        write(module, 9)
    with pytest.raises(SystemExit), make(options) as module:
        write(module, 2)
        sys.exit()
    with pytest.raises(ZeroDivisionError), make(options) as module:
        write(module, 3)
        raise ZeroDivisionError
    with pytest.warns(jembed.RecoveryWarning, match="flush 2,"):
        table = table_in(options, "a")
    assert table.read([1, 2, 3])[:, 0].tolist() == [1, 2, 0]


def test_a_table_that_was_dropped_is_closed_before_its_store_is_opened_again(tmp_path):
    options = Offload("ssd", path=tmp_path, cache_rows=4)
    table_in(options).write([7], [[1, 2]])
    gc.collect()
    np.testing.assert_array_equal(table_in(options).read([7]), [[1, 2]])


def test_a_store_refuses_another_embedding_init(tmp_path):
    """It holds only the rows that were written or trained."""
    rows = np.arange(24, dtype=np.float32).reshape(12, 2)

    def table(**options):
        placement = Placement(memory=Offload("ssd", path=tmp_path, cache_rows=4))
        return jembed.Embed(12, 2, placement=placement, rngs=nnx.Rngs(0), **options)

    with table(embedding_init=rows) as made:
        made.write([3], [[-1, -1]])
    for options in ({}, {"embedding_init": rows + 1}):
        with pytest.raises(ValueError, match="another embedding_init"):
            table(**options).read([5])
    with table(embedding_init=rows) as reopened:
        assert reopened.read([3, 5]).tolist() == [[-1, -1], [10, 11]]
