"""jembed is a guest in its user's process."""

import subprocess
import sys

from support import script_environment

PROGRAM = """
import atexit, gc, logging, os, signal, sys, threading, warnings

sys.modules["orbax"] = None
# The standard library's thread pools and weak references have hooks of their own.
import concurrent.futures.thread, flax.linen, flax.training.train_state, jax, numpy as np, optax
from flax import nnx

nnx.Optimizer(nnx.Embed(3, 2, rngs=nnx.Rngs(0)), optax.adam(1), wrt=nnx.Param)
hooks, at_fork = [], os.register_at_fork
os.register_at_fork = lambda **given: hooks.append(given) or at_fork(**given)

def settings():
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "at exit": (atexit._ncallbacks(), len(threading._threading_atexits)),
        "at fork": len(hooks),
        "threads": threading.enumerate(),
        "environment": dict(os.environ),
        "warnings": (list(warnings.filters), warnings.showwarning, np.geterr()),
        "errors": (sys.excepthook, threading.excepthook, list(logging.root.handlers)),
        "collector": (gc.isenabled(), gc.get_threshold(), list(gc.callbacks)),
        "imports": (list(sys.path), list(sys.meta_path)),
        "jax": {name: jax.config.values[name] for name in options},
    }

options = list(jax.config.values)
before = settings()
import jembed

for memory in (None, "pinned_host", "dram"):
    placement = jembed.Placement(memory=memory)
    model = nnx.Dict(
        one=jembed.Embed(9, 2, placement=placement, rngs=nnx.Rngs(0)),
        many=jembed.EmbeddingCollection({"a": jembed.Table(9, 2)}, rngs=nnx.Rngs(0)),
    )
    for sparse in ("tx", jembed.optim.adam(1)) if memory is None else (jembed.optim.adam(1),):
        optimizer = jembed.Optimizer(model, optax.adam(1), sparse=sparse)
    model.many({"a": np.array([1])})
    changed = [name for name, now in settings().items() if now != before[name]]
    assert not changed, (memory, changed)

# One process saves and restores without Orbax, and a save that fails is reported at exit.
model.bias, base = nnx.Param(np.ones(3)), sys.argv[1] + "/base"
jembed.restore(jembed.save(base, model).path, model)
jembed.apply_delta(jembed.save_delta(sys.argv[1] + "/delta", model, since=base).path, model)
jembed.storage.checkpoints._dense.bytes_of = lambda array: 1 / 0
jembed.save(base, model, background=True)
print("the end")
"""


def test_importing_and_making_models_changes_nothing_for_the_process(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path]
    result = subprocess.run(command, env=script_environment(), capture_output=True, text=True)
    assert result.stdout == "the end\n", result.stderr
    assert "ZeroDivisionError" in result.stderr
