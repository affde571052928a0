"""How sharded tables are made, read, fed and refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax.nn import initializers
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jembed
from jembed._tables._initial_rows import NotRowByRow, rowwise_initializer
from jembed.sharding import ColumnWise, Grid, Replicated, RowWise, TableWise, shard_batch

from meshes import both_axis_types, make_mesh, needs_8_devices, put, sharded
from support import assert_close, assert_equal, assert_trees_close, f64, normal, random_bags

pytestmark = needs_8_devices


def embed(num_rows, width, scheme, mesh=None, **options):
    placement = scheme and sharded(scheme, device=mesh)
    return jembed.Embed(num_rows, width, placement=placement, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize(
    ("num_rows", "sizes", "scheme"),
    [
        (5, (2,), RowWise("x")),
        (3, (8,), RowWise("x")),
        (3, (8,), RowWise("x", contiguous=True)),
        (37, (2, 4), Grid("y", "x")),
        (37, (3,), Replicated()),
    ],
)
def test_initial_values_and_lookups_do_not_depend_on_the_mesh(num_rows, sizes, scheme):
    model, alone = embed(num_rows, 6, scheme, make_mesh(*sizes)), embed(num_rows, 6, None)
    assert model.embedding.shape == (num_rows, 6)
    assert_equal(model.embedding[...], alone.embedding[...])
    ids = np.array([[num_rows - 1, 0], [2, 2]])
    assert_equal(model(ids), alone(ids))


@pytest.mark.parametrize(
    "initializer",
    [
        initializers.truncated_normal(0.02),
        initializers.glorot_uniform(),
        initializers.constant(np.arange(4.0)),
        lambda key, shape, dtype: jax.random.bernoulli(jax.random.split(key)[1], 0.5, shape) * 1.0,
    ],
)
@pytest.mark.standard_promotion
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_some_rows_are_drawn_as_they_are_in_the_whole(initializer, dtype):
    key, rows, columns = jax.random.key(3), np.array([7, 0, 1999]), np.array([1, 3])
    with jax.numpy_rank_promotion("allow"):
        draw = rowwise_initializer(initializer, key, (2000, 4), dtype)
        whole = np.asarray(initializer(key, (2000, 4), dtype))
    np.testing.assert_allclose(f64(draw(key, rows, columns)), f64(whole[rows][:, columns]), 1e-5)


def test_a_table_and_its_state_are_born_in_shards():
    def make():
        model = embed(1 << 22, 16, RowWise("x"))
        rule = jembed.optim.partial_rowwise_adam(1)
        return model, jembed.Optimizer(model, optax.sgd(1), sparse=rule)

    with jax.set_mesh(make_mesh(8)):
        memory = jax.jit(make).lower().compile().memory_analysis()
    shard_bytes = (1 << 22) * 16 * 4 // 8
    assert 2 * shard_bytes < memory.output_size_in_bytes < 2.1 * shard_bytes
    assert memory.temp_size_in_bytes < shard_bytes


def test_an_initializer_that_needs_the_whole_table_still_works_and_warns():
    with pytest.raises(NotRowByRow):
        rowwise_initializer(initializers.orthogonal(), jax.random.key(0), (5000, 4), np.float32)
    by_numpy = lambda key, shape, dtype: normal(*shape)
    with pytest.warns(jembed.PerformanceWarning, match="'words' is made whole"):
        model = embed(70001, 16, RowWise("x"), make_mesh(3), embedding_init=by_numpy, name="words")
    assert_equal(model.embedding[...], normal(70001, 16))


@both_axis_types
def test_reading_and_writing_rows(explicit):
    mesh, rows = make_mesh(2, 4, explicit=explicit), normal(11, 4)
    with jax.set_mesh(mesh):
        model = embed(11, 4, Grid("y", "x", wire_dtype=jnp.bfloat16))
        model.embedding[...] = rows
        model.write(put(np.array([3, 10, 3, 0]), mesh, "y"), put(normal(4, 4), mesh, "y"))
        rows[[10, 3, 0]] = normal(4, 4)[1:]
        assert_equal(model.read([[10], [1]]), rows[[[10], [1]]])
        assert_equal(np.concatenate([block for _, block in model.iter_rows(8)]), rows)
        assert_equal(np.asarray(model.embedding), rows)


@both_axis_types
@pytest.mark.parametrize(
    ("num_rows", "scheme"),
    [
        (12, RowWise("y", contiguous=True)),
        (11, Grid("y", "x")),
        (11, RowWise("x", contiguous=True)),
    ],
)
def test_tied_output_weights(num_rows, scheme, explicit):
    mesh, ids = make_mesh(2, 4, explicit=explicit), np.arange(16).reshape(8, 2) % 11

    def stepped(model, ids):
        optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=jembed.optim.rowwise_adagrad(0.1))

        @nnx.jit
        def step(model, optimizer, ids):
            loss = lambda model: jnp.sin(model.attend(model(ids))).sum()
            optimizer.update(model, jembed.grad(loss)(model))
            return model.attend(model(ids))

        return step(model, optimizer, ids), model.embedding[...]

    with jax.set_mesh(mesh):
        actual = stepped(embed(num_rows, 4, scheme), put(ids, mesh, "x"))
    assert_trees_close(actual, stepped(embed(num_rows, 4, None), ids))


@pytest.mark.standard_promotion
@pytest.mark.parametrize("optimizer_type", [nnx.Optimizer, jembed.Optimizer])
def test_dense_optimizers_and_unused_tables(optimizer_type):
    def stepped(scheme, mesh):
        model = nnx.Dict(used=embed(11, 4, scheme, mesh), unused=embed(7, 4, scheme, mesh))
        optimizer = optimizer_type(model, optax.adamw(0.1), wrt=nnx.Param)
        grad = nnx.grad if optimizer_type is nnx.Optimizer else jembed.grad

        @nnx.jit
        def step(model, optimizer):
            grads = grad(lambda model: jnp.sin(model.used(np.array([1, 1, 9]))).sum())(model)
            optimizer.update(model, grads)
            return grads["used"]["embedding"][...]

        return step(model, optimizer), model.used.embedding[...], model.unused.embedding[...]

    assert_trees_close(stepped(RowWise("x"), make_mesh(3)), stepped(None, None))


def test_a_module_inside_a_shard_map():
    mesh, ids = make_mesh(4), np.arange(8) % 5
    model = embed(5, 2, RowWise("x"), mesh, name="words")
    graph, state = nnx.split(model)
    look_up = lambda state, ids: nnx.merge(graph, state)(ids)
    specs = lambda spec: {"mesh": mesh, "in_specs": (spec, P("x")), "out_specs": P("x")}
    rows = jax.jit(jax.shard_map(look_up, **specs(model.embedding.spec)))(state, ids)
    assert_equal(rows, np.asarray(model.embedding)[ids])
    with pytest.raises(ValueError, match=r"table 'words' is sharded along the axis 'x'.*shard_map"):
        jax.jit(jax.shard_map(look_up, **specs(P())))(state, ids)


def test_linen_trains_and_refuses_a_checkpoint_in_another_order():
    ids = np.array([1, 1, 9, 4, 0, 2])

    def stepped(placement):
        module = jembed.linen.Embed(11, 4, placement=placement)
        state = jembed.linen.TrainState.create(
            apply_fn=module.apply, params=module.init(jax.random.key(0), ids), tx=optax.sgd(1),
            sparse=jembed.optim.adam(0.1),
        )  # fmt: skip
        loss = lambda params: jnp.sin(module.apply(params, ids)).sum()
        step = jax.jit(lambda state: state.apply_gradients(grads=jembed.grad(loss)(state.params)))
        return step(state).params["params"]["embedding"]

    on_3, on_2 = (stepped(sharded(RowWise("x"), device=make_mesh(size))) for size in (3, 2))
    assert_close(on_3[...], stepped(None))
    saved = serialization.to_bytes(on_3)
    assert_equal(jax.device_get(serialization.from_bytes(on_3, saved))._stored, on_3._stored)
    with pytest.raises(ValueError, match=r"saved as.*jembed\.save"):
        serialization.from_bytes(on_2, saved)


def test_stochastic_rounding_differs_between_shards_and_is_unbiased():
    options = {"param_dtype": jnp.bfloat16, "embedding_init": initializers.ones}
    model = embed(512, 32, Grid("x", "y"), make_mesh(2, 2), **options)
    optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=jembed.optim.sgd(2**-9))
    loss = lambda model: model(np.arange(512)).astype(np.float32).sum()
    nnx.jit(lambda m, o: o.update(m, jembed.grad(loss)(m)))(model, optimizer)
    rows = np.asarray(model.embedding).astype(np.float64)
    assert abs(rows.mean() - (1 - 2**-9)) < 1e-4
    assert (rows[0::2] != rows[1::2]).mean() > 0.4 and (rows[:, :16] != rows[:, 16:]).mean() > 0.4


def test_ids_sorted_by_frequency_spread_over_the_shards():
    model = embed(
        8000, 1, RowWise("x"), make_mesh(8), embedding_init=1 / np.arange(1, 8001)[:, None]
    )
    loads = [float(shard.data.sum()) for shard in jax.tree.leaves(model)[0].addressable_shards]
    assert max(loads) < 1.7 * np.mean(loads)  # With blocks it would be 6.3 times.


@pytest.mark.parametrize("packs", [False, True])
def test_a_short_batch_is_padded_and_masked(packs):
    mesh, bags = make_mesh(2, 4), random_bags(9, (3, 0, 1, 9, 4), weighted=True)
    tables = {
        "a": jembed.Table(9, 2, placement=sharded(RowWise("y"), device=mesh)),
        "b": jembed.Table(5, 2, mode=None, placement=sharded(RowWise("y"), device=mesh)),
        "plain": jembed.Table(5, 3, mode="mean"),
    }
    model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
    features = {"a": bags, "b": np.arange(10).reshape(5, 2) % 5, "plain": np.eye(5, dtype=int)}
    batch = {
        "ids": model.pack(features) if packs else features,
        "real": np.ones(5, bool),
        "epoch": 3,
    }
    batch = shard_batch(batch, NamedSharding(mesh, P("y")), batch_size=12)
    assert_equal(batch["real"], np.arange(12) < 5)
    assert batch["epoch"] == 3 and batch["real"].sharding.spec == P("y")
    look_up = jax.jit(lambda model, ids: model(ids))
    rows, expected = look_up(model, batch["ids"]), look_up(model, features)
    assert_trees_close(jax.tree.map(lambda each: each[:5], rows), expected)
    assert_equal(rows["a"][5:], np.zeros((7, 2)))


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (random_bags(9), {"capacity": 8}, "capacity is 8, but .* has 13 ids"),
        (np.ones(6), {"batch_size": 4}, "batch_size is 4, but a process has 6"),
        ({"ids": np.array([2**40, 1])}, {}, r"batch\['ids'\]\[0\] is .* does not fit"),
        ([jembed.Bags([1, 2], [0, 2, 1])], {}, r"batch\[0\], offsets\[2\] is 1"),
    ],
)
def test_shard_batch_cuts_nothing_off(batch, options, message):
    with pytest.raises(ValueError, match=message):
        shard_batch(batch, make_mesh(2), **options)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (RowWise("z"), "table 'items' .* no axis 'z'. Use one of 'x', 'y'"),
        (ColumnWise("y"), "table 'items' has 6 columns, .* 4 devices along the axis 'y'"),
        (TableWise("x", 2), "table 'items' is placed at index 2 of the axis 'x'"),
    ],
)
def test_a_placement_that_cannot_work_names_the_table_and_the_axis(scheme, message):
    tables = {"items": jembed.Table(10, 6, placement=sharded(scheme))}
    with jax.set_mesh(make_mesh(2, 4)), pytest.raises(ValueError, match=message):
        jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))


def test_other_mistakes():
    with pytest.raises(
        ValueError, match=r"'words' is sharded RowWise\('x'\), but there is no mesh"
    ):
        embed(4, 2, RowWise("x"), name="words")
    model = embed(4, 2, RowWise("x"), make_mesh(2), name="words")
    with jax.set_mesh(make_mesh(4)), pytest.raises(ValueError, match=r"'words' lies on .*'x': 2"):
        model(np.arange(4))
    with pytest.raises(ValueError, match=r"'w' has 5 rows, .* along the axis 'x'"):
        jembed.embedding(normal(5, 2), [0], placement=model.placement, name="w")
    model.embedding.set_value(jnp.ones((4, 2)))
    with pytest.raises(ValueError, match=r"'words' is sharded .* plain array"):
        model(np.arange(4))


def test_tables_of_one_shape_are_made_on_their_own_meshes():
    def devices_of(mesh):
        where = jembed.Placement(mesh, sharding=jembed.sharding.RowWise("x"))
        embed = jembed.Embed(7, 3, placement=where, rngs=nnx.Rngs(0))
        return jax.tree.leaves(embed)[0].devices()

    first, second = (jax.sharding.Mesh(jax.devices()[at : at + 2], ("x",)) for at in (0, 2))
    with jax.set_mesh(first):
        assert devices_of(None) == set(first.devices)
    assert [devices_of(first), devices_of(second)] == [set(first.devices), set(second.devices)]


@pytest.mark.parametrize("explicit", [False, True])
def test_a_replicated_array_gets_state_for_each_row(explicit):
    with jax.set_mesh(mesh := make_mesh(3, explicit=explicit)):
        state = jembed.optim.rowwise_adagrad(0.1).init(put(normal(6, 4), mesh, None, None))
    (sums,) = state.slots.values()
    assert sums.shape == (6,) and sums.sharding.mesh == mesh and sums.is_fully_replicated
