"""A cast, a product, a branch or a loop around a lookup changes no value, and copies no table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jembed
from jembed.sharding import RowWise

from meshes import make_mesh, needs_8_devices, sharded
from support import assert_close, assert_trees_close, normal, on_cpu_only, temporary_bytes

IDS = np.array([[3, 1, 3], [0, 2, 5]], np.int32)
LAYERS = 3


def sparse(table, ids):
    return jnp.sin(jembed.embedding_bag(table, ids).astype(np.float32)).sum()


def plain(table, ids):
    return jnp.sin(
        table[ids].astype(np.float32).sum(1).astype(table.dtype).astype(np.float32)
    ).sum()


def carried(look, table, ids):
    step = jax.checkpoint(lambda carry, own: ((carry[0], carry[1] + look(carry[0], own)), None))
    return lax.scan(step, (table, 0.0), jnp.stack([ids, ids + 1]))[0][1]


def scanned(look, tables, ids, wrap=lambda step: step, **options):
    step = wrap(lambda total, table: (jnp.cos(total) + look(table, ids), None))
    return lax.scan(step, 0.0, tables, **options)[0]


def branches(look, table, ids):
    return lax.cond(ids[0, 0] > 1, lambda: look(table, ids), lambda: 2 * look(table, ids[:1]))


USES = {
    "cast": lambda look, table, ids: look(table.astype(jnp.bfloat16), ids),
    "times 4": lambda look, table, ids: look(table * 4, ids),
    "divided in a jit": lambda look, table, ids: jax.jit(look)(table / ids[0, 0].astype("f4"), ids),
    "cond": branches,
    "the other branch": lambda look, table, ids: branches(look, table, ids // 3),
    "one branch": lambda look, table, ids: lax.cond(
        ids[0, 0] > 1, look, lambda *_: 0.0, table, ids
    ),
    "carried": carried,
    "layers": scanned,
    "layers in reverse": lambda *args: scanned(*args, reverse=True, unroll=2),
    "layers under remat": lambda *args: scanned(*args, jax.checkpoint),
    "layers, scaled": lambda look, tables, ids: scanned(look, 2 * tables, ids, jax.checkpoint),
    "layers with a cond": lambda look, *args: scanned(lambda *a: branches(look, *a), *args),
    "layers under vmap": lambda look, tables, ids: jax.vmap(look, (0, None))(tables, ids).prod(),
    "layers by index": lambda look, tables, ids: look(tables[2], ids) * look(tables[0], ids + 1),
}


def shape_of(name, rows, width):
    return (LAYERS, rows, width) if name.startswith("layers") else (rows, width)


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("wrap", [jax.jit, lambda fun: fun], ids=["jit", "eager"])
def test_the_value_and_the_gradient_are_those_of_plain_indexing(name, wrap):
    table, ids = jnp.asarray(normal(*shape_of(name, 9, 4))), jnp.asarray(IDS)
    value, grad = wrap(jembed.value_and_grad(lambda t, i: USES[name](sparse, t, i)))(table, ids)
    expected = jax.jit(jax.value_and_grad(lambda t, i: USES[name](plain, t, i)))(table, ids)
    assert isinstance(grad, jembed.SparseGrad)
    assert_trees_close((value, grad), expected, slack=1000 if name == "cast" else 1)


@on_cpu_only
@pytest.mark.parametrize("name", USES)
def test_a_step_holds_nothing_of_a_tables_size(name):
    table = jax.ShapeDtypeStruct(shape_of(name, 1 << 16, 64), np.float32)
    loss = lambda table, ids: USES[name](sparse, table, ids)
    both = lambda *args: (jembed.grad(loss)(*args), jembed.without_table_copies(loss)(*args))
    assert temporary_bytes(jax.jit(both).lower(table, IDS)) < 100_000


def test_a_table_that_is_also_used_whole_has_the_dense_gradient():
    def loss(look, tables):
        return scanned(lambda table, ids: look(table * 2, ids) + (table**2).sum(), tables, IDS)

    tables = normal(LAYERS, 9, 4)
    grad = jax.jit(jembed.grad(lambda tables: loss(sparse, tables)))(tables)
    assert_close(grad, jax.grad(lambda tables: loss(plain, tables))(tables), slack=100)


def test_a_dense_weight_of_a_tables_shape_adds_no_loop():
    def loss(look, params):
        step = lambda total, own: (total + look(own[0], IDS) * (own[1].T @ own[1]).sum(), None)
        return lax.scan(step, 0.0, params)[0]

    params = normal(LAYERS, 9, 4), normal(LAYERS, 9, 4, seed=1)
    grad = jax.jit(jembed.grad(lambda params: loss(sparse, params)))
    assert str(grad.trace(params).jaxpr).count(" scan[") == 2
    assert_trees_close(grad(params), jax.grad(lambda params: loss(plain, params))(params), slack=10)


def test_a_table_that_the_loop_changes_is_read_as_it_has_become():
    def loss(look, table):
        return lax.scan(lambda table, ids: (table * 2, look(table, ids)), table, IDS[:, None])[
            1
        ].sum()

    table = normal(9, 4)
    actual = jax.jit(jembed.value_and_grad(lambda table: loss(sparse, table)))(table)
    assert_trees_close(actual, jax.value_and_grad(lambda table: loss(plain, table))(table))


def test_a_bad_id_reaches_no_other_layer():
    def loss(tables, ids):
        return lax.map(
            lambda table: jembed.embedding(table, ids, out_of_range="skip"), tables
        ).sum()

    value, grad = jax.jit(jembed.value_and_grad(loss))(
        np.ones((2, 3, 1), "f4"), np.array([3, -1, 1])
    )
    assert value == 2
    assert grad.to_dense()[..., 0].tolist() == [[0, 1, 0], [0, 1, 0]]


def test_layers_with_more_rows_than_ids_can_name_are_refused():
    tables = jax.ShapeDtypeStruct((3, 1 << 30, 1), np.float32)
    with pytest.raises(ValueError, match="3 layers of 1,073,741,824 rows are one table"):
        jax.eval_shape(jembed.grad(lambda tables: scanned(sparse, tables, IDS)), tables)


@on_cpu_only
def test_a_program_that_copies_each_layer_says_so():
    tables = jax.ShapeDtypeStruct((LAYERS, 1 << 20, 64), np.float32)
    with pytest.warns(jembed.PerformanceWarning, match="without_table_copies"):
        jax.jit(lambda tables: scanned(sparse, tables, IDS)).lower(tables)


@on_cpu_only
@needs_8_devices
def test_layers_that_are_cut_along_auto_axes_need_their_placement():
    sharding = NamedSharding(mesh := make_mesh(2), P(None, "x"))
    tables = jax.ShapeDtypeStruct((LAYERS, 1 << 16, 64), np.float32, sharding=sharding)

    def lower(**options):
        look = lambda table, ids: jembed.embedding(table, ids, **options).sum()
        with jax.set_mesh(mesh):
            return jax.jit(jembed.value_and_grad(lambda t: scanned(look, t, IDS))).lower(tables)

    with pytest.warns(jembed.PerformanceWarning, match="gathers a whole sharded table"):
        lower()
    assert temporary_bytes(lower(placement=sharded(RowWise("x")))) < 100_000


class Noisy(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.linear = jembed.Embed(9, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
        self.dropout, self.norm = nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)
        self.unused = jembed.Embed(5, 4, rngs=rngs)

    def loss(self, ids, scale):
        out = self.norm(self.linear(self.dropout(self.embed(ids).sum(1))))
        return scale * jnp.sin(out).sum(), out


@pytest.mark.parametrize("wrap", [nnx.jit, lambda fun: fun], ids=["jit", "eager"])
def test_accumulation_equals_a_loop_over_the_microbatches(wrap):
    batches, model, twin = np.stack([IDS, IDS + 1, IDS // 2]), Noisy(), Noisy()
    accumulated = jembed.value_and_grad(Noisy.loss, has_aux=True, accumulate=True)
    (loss, aux), grads = wrap(accumulated)(model, batches, 3.0)
    one = nnx.jit(nnx.value_and_grad(Noisy.loss, has_aux=True))
    each = jax.tree.map(lambda *all: np.stack(all), *(one(twin, ids, 3.0) for ids in batches))
    assert isinstance(grads["embed"]["embedding"].get_value(), jembed.SparseGrad)
    assert_close(loss, each[0][0].mean(0), slack=10)
    assert_close(aux, each[0][1], slack=10)
    assert_trees_close(grads, jax.tree.map(lambda grad: grad.mean(0), each[1]), slack=100)
    changing = nnx.BatchStat, nnx.RngCount
    assert_trees_close(nnx.state(model, changing), nnx.state(twin, changing))


@on_cpu_only
def test_accumulation_holds_two_dense_gradients_however_many_microbatches_there_are():
    def loss(params, ids):
        return jnp.tanh(jembed.embedding(params["table"], ids) @ params["weight"]).sum()

    shapes = {"table": (1 << 16, 1024), "weight": (1024, 1024)}
    params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    step = jax.jit(jembed.grad(loss, accumulate=True))
    assert temporary_bytes(step.lower(params, np.zeros((32, 4), np.int32))) < 9 << 20


def test_microbatches_of_different_counts_are_refused():
    grad = jembed.grad(lambda table, ids, _: sparse(table, ids), accumulate=True)
    with pytest.raises(ValueError, match=r"have the lengths \[1, 4\]"):
        grad(normal(9, 4), IDS[None], np.ones(4))
