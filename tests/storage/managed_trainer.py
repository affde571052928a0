"""A run that Orbax's manager saves. As a script, it stops itself before each change of a file."""

import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import jembed

STEPS = 4
TX, RULE = optax.adam(0.1), jembed.optim.adam(0.1)


def build(store=None):
    memory = jembed.Offload("ssd" if store else "dram", path=store, cache_rows=4)
    rngs, placement = nnx.Rngs(0), jembed.Placement(memory=memory)
    model = nnx.Dict(
        user=jembed.Embed(None, 4, placement=placement, rngs=rngs),
        film=jembed.Embed(9, 4, rngs=rngs),
        head=nnx.Linear(4, 1, rngs=rngs),
        dropout=nnx.Dropout(0.2, rngs=rngs),
    )
    return model, jembed.Optimizer(model, TX, sparse=RULE)


def batch_at(step):
    users, films = np.random.default_rng(step).integers(9, size=(2, 3), dtype=np.int32)
    return {"user": jembed.Keys(users.astype(np.int64) << 40), "film": films}


@jax.jit
def stepped(model, optimizer, batch):
    def loss(model):
        mixed = model.dropout(model.user(batch["user"]) + model.film(batch["film"]))
        return ((model.head(mixed) - 1) ** 2).mean()

    model, optimizer = nnx.clone((model, optimizer))
    optimizer.update(model, jembed.grad(loss)(model))
    return nnx.state((model, optimizer))


def run(folder, store=None, steps=STEPS, watch=False, **options):
    """Resumes from the latest step, and returns which that was, and all that it has learned."""
    model, optimizer = build(store)
    options = ocp.CheckpointManagerOptions(max_to_keep=1, **options)
    with ocp.CheckpointManager(folder, options=options) as manager:
        if start := manager.latest_step() or 0:
            assert manager.restore(start, args=jembed.orbax.Restore(model, optimizer)) == start
        batches = jembed.prefetch(map(batch_at, range(start, steps)), model, optimizer)
        for step, batch in enumerate(batches, start + 1):
            nnx.update((model, optimizer), stepped(model, optimizer, batch))
            if watch and step == 2:
                manager.wait_until_finished()
                sys.addaudithook(stop_before_changes)
            manager.save(step, args=jembed.orbax.Save(model, optimizer, extra=step))
    arrays = model.user.read(np.arange(9) << 40), model.film.embedding[...], model.head.kernel[...]
    model.user.close(flush=False)
    return start, [np.asarray(array).tobytes() for array in arrays]


def stop_before_changes(event, arguments):
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_write or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir"):
        os.kill(os.getpid(), signal.SIGSTOP)


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    sys.dont_write_bytecode = True
    root = Path(sys.argv[1])
    run(root / "steps", root / "store", watch=True)
