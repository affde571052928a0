"""Counts the launches of lookups and steps, compiled for the H100 with the default checks of ids.

The test runs this file as a script, which does the compiling.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import ShapeDtypeStruct as Spec

import jembed
from benchmarks import mlperf
from jembed import optim
from jembed.offload.cache import _device_index
from tests.gpu import absent_gpu

ROWS, WIDTH, BATCH = 4_000_000, 128, 8192
TABLE = Spec((ROWS, WIDTH), np.float32)
IDS = np.zeros((BATCH, 20), np.int32)
BAGS = jembed.Bags(IDS.ravel(), np.arange(BATCH + 1, dtype=np.int32) * 20)
WEIGHTED = jembed.Bags(BAGS.ids, BAGS.offsets, np.ones(IDS.size, np.float32))
KEYS = Spec((IDS.size, 2), np.uint32)
INDEX = _device_index._Arrays(Spec((ROWS * 5, 8), np.int32), Spec((ROWS * 10, 2), np.uint32))

MOST_LAUNCHES = {
    "rows": 1,
    "an array of bags": 1,
    "bags": 2,
    "a weighted mean of 16-bit rows with padding": 2,
    "the largest of quantized rows": 2,
    "26 packed tables": 2,
    "features that are not packed": 4,
    "batch_index_select": 1,
    "the gradient of weights": 6,
    "index_add": 7,
    "unique": 20,
    "a step": 14,
    "a step of means": 14,
    "a step of Adam on 16-bit rows": 14,
}
CHECKED_BY_XLA = ("unique", "xla")
WRITES_A_RECORD = re.compile(r"(%rd\d+), 116982\d{9};.*st\.global\.v4\.b32 \[\1\+0\]", re.DOTALL)


def step(model, optimizer, batch, cotangent, **options):
    grads = jembed.grad(lambda model: jnp.vdot(jnp.tanh(model(batch, **options)), cotangent))(model)
    optimizer.update(model, grads)
    return model, optimizer


def compile_step(make_model, rule, batch, **options):
    def make():
        model = make_model(rngs=nnx.Rngs(0))
        return model, jembed.Optimizer(model, optax.sgd(0.1), sparse=rule)

    model, optimizer = jax.eval_shape(make)
    cotangent = jax.eval_shape(lambda model: model(batch, **options), model)
    return absent_gpu.compile_for(
        functools.partial(step, **options),
        model,
        optimizer,
        batch,
        cotangent,
        donate_argnums=(0, 1),
    )


def compile_all():
    compile = absent_gpu.compile_for
    pool = lambda **options: functools.partial(jembed.embedding_bag, **options)
    tables = {f"t{i}": jembed.Table(min(rows, ROWS), WIDTH) for i, rows in enumerate(mlperf.ROWS)}
    make_collection = functools.partial(jembed.EmbeddingCollection, tables)
    collection = jax.eval_shape(lambda: make_collection(rngs=nnx.Rngs(0)))
    features = {
        name: np.zeros((BATCH, size), np.int32)
        for name, size in zip(tables, mlperf.BAG_SIZES, strict=True)
    }
    packed, concatenated = collection.pack(features), lambda model, ids: model(ids, concat=True)
    bag = functools.partial(jembed.EmbeddingBag, ROWS, WIDTH)
    adagrad, halves = optim.rowwise_adagrad(0.1), Spec(TABLE.shape, jnp.bfloat16)
    quantized = jax.eval_shape(functools.partial(jembed.quantize, dtype="int4"), TABLE)
    return {
        "rows": compile(jembed.embedding, TABLE, IDS),
        "an array of bags": compile(pool(mode="mean"), TABLE, IDS),
        "bags": compile(pool(), TABLE, BAGS),
        "a weighted mean of 16-bit rows with padding": compile(
            pool(mode="mean", padding_id=0), halves, WEIGHTED
        ),
        "the largest of quantized rows": compile(pool(mode="max"), quantized, BAGS),
        "26 packed tables": compile(concatenated, collection, packed),
        "batch_index_select": compile(
            jembed.batch_index_select, [TABLE, halves, Spec((9, 3), np.float32)], [BAGS.ids] * 3
        ),
        "the gradient of weights": compile(
            jax.grad(
                lambda weights, table, ids: jembed.embedding_bag(table, ids, weights=weights).sum()
            ),
            Spec(IDS.shape, np.float32),
            halves,
            IDS,
        ),
        "index_add": compile(
            jembed.index_add, TABLE, BAGS.ids, Spec((IDS.size, WIDTH), np.float32), donate_argnums=0
        ),
        "a step": compile_step(bag, adagrad, BAGS),
        "a step of means": compile_step(functools.partial(bag, mode="mean"), adagrad, BAGS),
        "a step of Adam on 16-bit rows": compile_step(
            functools.partial(bag, param_dtype=jnp.bfloat16), optim.adam(0.1), BAGS
        ),
        "unique": compile(
            functools.partial(jembed.unique, size=99, return_inverse=True, on_overflow="warn"),
            BAGS.ids,
        ),
        "a probe of the index": compile(_device_index._probe, INDEX, KEYS, Spec((IDS.size,), bool)),
        "an insertion in it": compile(
            _device_index._insert, INDEX, KEYS, BAGS.ids, BAGS.ids, donate_argnums=0
        ),
        "pad_sequences": compile(
            functools.partial(jembed.pad_sequences, max_length=9, keep="first"),
            Spec((IDS.size, WIDTH), np.float32),
            BAGS,
        ),
        "features that are not packed": compile(concatenated, collection, {"t0": IDS, "t1": BAGS}),
        "xla": compile(functools.partial(jembed.embedding, implementation="xla"), TABLE, IDS),
    }


def test_few_launches_and_no_wait_for_the_host():
    programs = absent_gpu.run_compiler_script(__file__)
    for name, most in MOST_LAUNCHES.items():
        assert 0 < len(programs[name].launches) <= most, (name, programs[name].launches)
    for name in CHECKED_BY_XLA:
        assert "jembed_write_records" in programs[name].launches, name
    for name, program in programs.items():
        waits = [each for each in program.launches if each == "conditional" or "callback" in each]
        assert not waits, name
        assert not any(kernel.spilled_bytes for kernel in program.kernels), name
    for name in ("a probe of the index", "an insertion in it"):
        assert programs[name].temporary_bytes < 200 * IDS.size, name
    # The warning is one 16-byte store to the fault log's address.
    for name in ("rows", "bags", "unique"):
        assert any(WRITES_A_RECORD.search(kernel.ptx) for kernel in programs[name].kernels), name


if __name__ == "__main__":
    with absent_gpu.as_if_present():
        absent_gpu.report(compile_all())
