"""One of two processes, which restore a checkpoint that one process saved, and save it again."""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jembed
from jembed._blocks import _table_rows
from jembed.sharding import ColumnWise, RowWise


def build(mesh=None):
    def table(num_rows, scheme, memory=None):
        placement = jembed.Placement(mesh, memory=memory, sharding=scheme if mesh else None)
        return jembed.Embed(num_rows, 4, placement=placement, rngs=nnx.Rngs(0))

    model = nnx.Dict(
        rows=table(37, RowWise("x")),
        columns=table(21, ColumnWise("x")),
        virtual=table(None, RowWise("x"), jembed.Offload("dram", cache_rows=8)),
        dense=nnx.Param(jax.numpy.zeros((2, 3))),
    )
    return model, jembed.Optimizer(model, optax.sgd(1), sparse=jembed.optim.rowwise_adagrad(1))


def main(port, index, folder):
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_disable_most_optimizations", True)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    _table_rows.BLOCK_BYTES = 200
    mesh = Mesh(jax.devices(), ("x",))
    model, optimizer = nnx.eval_shape(lambda: build(mesh))
    cut = NamedSharding(mesh, PartitionSpec("x"))
    model.dense.set_value(jax.ShapeDtypeStruct((2, 3), np.float32, sharding=cut))
    jembed.restore(folder / "one", model, optimizer)
    jembed.save(folder / "two", model, optimizer, background=True)
    jembed.restore(folder / "two", model, optimizer)
    with ocp.CheckpointManager(folder / "steps") as manager:
        manager.save(1, args=jembed.orbax.Save(model, optimizer))
        manager.wait_until_finished()
        manager.restore(1, args=jembed.orbax.Restore(model, optimizer))
    jembed.save_tables(folder / "two.npz", model)
    model.virtual.write([-5], np.ones((1, 4)))
    jembed.save_delta(folder / "delta", model, since=folder / "two")

    # Neither process waits for ever when the other fails alone.
    for call in (jembed.restore, jembed.save):
        try:
            call(folder / ("absent" if index else "one"), model, optimizer)
        except (OSError, RuntimeError) as error:
            print("failed:", error)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
