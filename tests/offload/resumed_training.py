"""Restores checkpoints in a process of its own, trains 10 more steps, and prints the result.

Its argument is JSON: for each case, the checkpoint and the arguments of `build`.
"""

import hashlib
import itertools
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from offload_models import ADAM, CACHE_ROWS, ROWS, batches, make, rows_of, train

import jembed

HUGE_KEYS = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, ROWS)


def build(tier, seed=0, is_virtual=False, **store):
    if tier == "sharded":
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
        placed = {"device": mesh, "sharding": jembed.sharding.RowWise("x")}
        return make(None, ADAM, seed=seed, placed=placed)
    if tier == "resident":
        return make(None, ADAM, seed=seed)
    if is_virtual:
        memory = jembed.Offload(tier, cache_rows=CACHE_ROWS, admit_after=2, **store)
        return make(memory, ADAM, seed=seed, rows=None, param_dtype=jnp.bfloat16)
    return make(jembed.Offload(tier, cache_rows=CACHE_ROWS, **store), ADAM, seed=seed)


def source(model, start, stop):
    keys = HUGE_KEYS if model.item.num_embeddings is None else None
    return itertools.islice(batches(20, keys=keys), start, stop)


def outcome(model, losses):
    rows = repr(sorted(rows_of(model.item).items())).encode()
    return [losses, hashlib.sha256(rows + np.asarray(model.head[...]).tobytes()).hexdigest()]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    jax.config.update("jax_default_matmul_precision", "highest")
    outcomes = []
    for path, options in json.loads(sys.argv[1]):
        model, optimizer = nnx.eval_shape(lambda options=options: build(seed=1, **options))
        done = jembed.restore(path, model, optimizer)
        outcomes.append(outcome(model, train(model, optimizer, source(model, done, 20))))
    print(json.dumps(outcomes))
    jembed.save(f"{path}-at-exit", model, optimizer, background=True)
