"""Trains a table in a folder or on a server until it is killed, and says what it has flushed."""

import os
import sys
import warnings

import jax
import numpy as np
import optax
from flax import nnx

import jembed

KEYS, FEATURES, BATCH, FLUSH_EVERY = 600, 4, 100, 4


def keys_of(batch):
    return np.random.default_rng(batch).permutation(KEYS)[:BATCH]


def open_table(options, name):
    placement, zeros = jembed.Placement(memory=options), nnx.initializers.zeros
    return jembed.Embed(
        KEYS, FEATURES, embedding_init=zeros, name=name, placement=placement, rngs=nnx.Rngs(0)
    )


def rule():
    """With a gradient of 1, the first moment is the row's number of steps, and the row follows."""
    counting = optax.chain(optax.trace(1.0), optax.scale(1.0))
    return jembed.optim.from_optax(counting)


def main(path, url):
    warnings.simplefilter("ignore", jembed.RecoveryWarning)
    options = {
        "ssd": jembed.Offload("ssd", path=path, cache_rows=150),
        "dram_ssd": jembed.Offload("dram_ssd", path=path, cache_rows=150, dram_bytes=20_000),
        "ps": jembed.Offload("ps", url=url, cache_rows=150),
    }
    tables = nnx.Dict({name: open_table(each, name) for name, each in options.items()})
    optimizer = jembed.Optimizer(tables, optax.sgd(1.0), sparse=rule())

    @nnx.jit(donate_argnums=(0, 1))
    def step(tables, optimizer, batch):
        total = lambda tables: sum(tables[name](slots).sum() for name, slots in batch.items())
        optimizer.update(tables, jembed.grad(total)(tables))

    starts = {name: tables[name].last_flush.batches for name in options}
    source = (
        {name: jembed.Keys(keys_of(start + taken)) for name, start in starts.items()}
        for taken in range(10**6)
    )
    for taken, batch in enumerate(jembed.prefetch(source, tables, optimizer), 1):
        step(tables, optimizer, batch)
        if taken % FLUSH_EVERY == 0:
            for name in options:
                os.write(1, f"{name} {tables[name].flush().number}\n".encode())


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    main(*sys.argv[1:])
