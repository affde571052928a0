"""Trains the model of dlrm.py with its tables and its batches spread over all the devices.

Each process feeds its own share of every batch, and the result does not depend on how many there
are. The training step is that of one device.
"""

import argparse
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from common.clicks import Rows, load_clicks
from common.datasets import PADDING
from common.options import parse_options
from dlrm import (
    BATCH_SIZE,
    DENSE_LEARNING_RATE,
    DLRM,
    TABLE_LEARNING_RATE,
    Batch,
    evaluate,
    make_batch,
    make_tables,
)
from flax import nnx
from jax import Array
from jax.sharding import Mesh

import jembed

TABLE_BYTES_PER_DEVICE = 4e9


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--devices", type=int, help="simulate this many CPU devices in each process")
    add("--processes", type=int, default=1, help="how many there are; started here if need be")
    add("--cluster", action="store_true", help="join the others as Slurm, Open MPI or a cloud says")
    add("--coordinator", help="host:port of process 0, if you start each process yourself")
    add("--process-id", type=int, help="goes with --coordinator")


def loss_fn(model: DLRM, batch: Batch, is_real: Array) -> Array:
    losses = optax.sigmoid_binary_cross_entropy(model(batch), batch.labels)
    return losses.mean(where=is_real)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: DLRM, optimizer: jembed.Optimizer, batch: Batch, is_real: Array) -> Array:
    loss, grads = jembed.value_and_grad(loss_fn)(model, batch, is_real)
    optimizer.update(model, grads)
    return loss


def batches(model: DLRM, rows: Rows, order: np.ndarray, mesh: Mesh) -> Iterator[Any]:
    """Each global batch with its mask. The last one is short, and some shares of it are empty."""
    share = -(-BATCH_SIZE // jax.process_count())
    for start in range(0, len(order), BATCH_SIZE):
        own = rows.take(order[start : start + BATCH_SIZE][jax.process_index() * share :][:share])
        local = make_batch(model, own), np.ones(len(own.labels), bool)
        yield jembed.sharding.shard_batch(local, mesh, batch_size=share)


def train(options: argparse.Namespace, mesh: Mesh) -> None:
    say = print if jax.process_index() == 0 else lambda *_: None
    rows, held_out, table_sizes = load_clicks(options.data, options.validate)
    tables, rule = make_tables(table_sizes), jembed.optim.rowwise_adagrad(TABLE_LEARNING_RATE)
    ids_per_row = {name: (ids != PADDING).sum() / len(ids) for name, ids in rows.ids.items()}
    plan = jembed.sharding.plan(
        tables,
        mesh,
        ids_per_batch={name: BATCH_SIZE * count for name, count in ids_per_row.items()},
        sparse=rule,
        memory_bytes=TABLE_BYTES_PER_DEVICE,
    )
    say(plan)

    model = DLRM(rows.numbers.shape[1], plan.apply(tables), nnx.Rngs(options.seed))
    steps = options.epochs * -(-len(rows.labels) // BATCH_SIZE)
    tx = optax.adam(optax.cosine_decay_schedule(DENSE_LEARNING_RATE, steps))
    optimizer = jembed.Optimizer(model, tx, sparse=rule)
    rng, losses = np.random.default_rng(options.seed), []
    for epoch in range(1, options.epochs + 1):
        shuffled = batches(model, rows, rng.permutation(len(rows.labels)), mesh)
        losses.append([float(train_step(model, optimizer, *batch)) for batch in shuffled])
        say(f"epoch {epoch}/{options.epochs}  loss {np.mean(losses[-1]):.4f}")

    area, _ = evaluate(model, batches(model, held_out, np.arange(len(held_out.labels)), mesh))
    say(f"\nAUC {area:.4f}")
    if options.json:
        say(json.dumps({"auc": area, "losses": losses}))


def start_processes(count: int) -> int:
    """Runs this command in `count` local processes. If one fails, the others are killed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, *sys.argv, "--coordinator", address, "--process-id"]
    processes = [subprocess.Popen([*command, str(index)]) for index in range(count)]
    try:
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.1)
        return int(any(codes))
    finally:
        for process in processes:
            process.kill()  # jax.distributed catches SIGTERM.


def main() -> None:
    data_help = "a file in Criteo's format, or a MovieLens folder"
    options = parse_options(__doc__, data=data_help, epochs=2, add_more=add_options)
    if options.processes > 1 and not options.coordinator and not options.cluster:
        sys.exit(start_processes(options.processes))
    if options.devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", options.devices)
    if options.coordinator:
        jax.distributed.initialize(options.coordinator, options.processes, options.process_id)
    elif options.cluster:
        jax.distributed.initialize()
    mesh = Mesh(np.array(jax.devices()), ("devices",))
    with jax.set_mesh(mesh):
        train(options, mesh)


if __name__ == "__main__":
    main()
