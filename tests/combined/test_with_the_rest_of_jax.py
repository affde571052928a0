"""jembed's objects under pickle, export, data loaders, and Flax's bridge and summaries."""

import pickle

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jembed
from jembed import Bags, Keys, Table, optim

from meshes import make_mesh, needs_8_devices, put, sharded
from support import assert_equal, normal, random_bags, train

RULES = [name for name in optim.__all__ if name.islower() and name in vars(optim._rules)]


def test_a_pickled_table_has_the_same_initial_values():
    rows = [
        jembed.EmbeddingCollection({"a": table}, rngs=nnx.Rngs(0)).tables["a"].embedding
        for table in (Table(20, 8), pickle.loads(pickle.dumps(Table(20, 8))))
    ]
    assert_equal(*rows)


def test_every_rule_can_be_pickled():
    assert len(RULES) == 9
    for name in RULES:
        assert repr(pickle.loads(pickle.dumps(rule := getattr(optim, name)(0.1)))) == repr(rule)


@pytest.mark.parametrize("rule", [optim.sgd(0.1), optim.adam(0.1, 0.5)], ids=str)
def test_a_pickled_rule_takes_the_same_steps(rule):
    table, batches = normal(9, 3), [(random_bags(9, seed=i), normal(6, 3)) for i in range(2)]
    copy = pickle.loads(pickle.dumps(rule))
    assert_equal(train(copy, table, batches)[0], train(rule, table, batches)[0])


def test_a_serialized_program_takes_bags():
    table, bags = normal(9, 3), Bags.from_lists([[4], [5, 6]], [[1], [2, 3]])
    program = jax.export.export(jax.jit(jembed.embedding_bag))(table, bags).serialize()
    pooled = jax.export.deserialize(program).call(table, bags)
    np.testing.assert_allclose(pooled, [table[4], 2 * table[5] + 3 * table[6]], 1e-6)


@pytest.mark.parametrize("kind", [Bags, Keys])
def test_bags_and_keys_compare_by_value(kind):
    bags = kind.from_lists([[4], [5, 6]])
    assert bags == kind.from_lists([[4], [5, 6]]) == bags.with_capacity(9)
    assert hash(bags) == hash(bags.with_capacity(9))
    for lists, weights in (
        ([[4, 5], [6]], None),
        ([[4], [5, 7]], None),
        ([[4], [5, 6]], [[1], [1, 2]]),
    ):
        assert bags != kind.from_lists(lists, weights)


def test_a_data_loader_may_map_over_keys():
    model = jembed.Embed(None, 2, placement=jembed.Placement(memory="dram"), rngs=nnx.Rngs(0))
    model.write([2**60, 1], [[1, 2], [3, 4]])
    batch = {"x": Keys([2**60, 1])}
    # A loader swaps each array for a handle to shared memory, sends the batch, and swaps back.
    sent = pickle.dumps(jax.tree.map(lambda array: array.tobytes(), batch))
    arrived = jax.tree.map(lambda data: np.frombuffer(data, np.int64), pickle.loads(sent))
    (fed,) = jembed.prefetch([arrived], model, train=False)
    assert_equal(model(fed["x"]), [[1, 2], [3, 4]])

    with pytest.raises(TypeError, match="not their int64 keys"):
        next(jembed.prefetch([jax.tree.map(np.float32, batch)], model, train=False))
    for cut_to_32_bits in (jax.device_put, jax.jit(lambda batch: 0)):
        with pytest.raises(TypeError, match="stay on the host"):
            cut_to_32_bits(batch)


@needs_8_devices
def test_initial_values_from_an_array_under_explicit_axes():
    rows, mesh = normal(64, 16), make_mesh(2, explicit=True)
    with jax.set_mesh(mesh):
        for source in (rows, put(rows, mesh, "x")):
            model = jembed.Embed(64, 16, embedding_init=source, rngs=nnx.Rngs(0))
            assert_equal(model.embedding[...], rows)


@needs_8_devices
def test_pack_comes_before_shard_batch():
    with jax.set_mesh(mesh := make_mesh(2)):
        rows, placement = np.arange(10, 16)[:, None], sharded(jembed.sharding.TableWise("x", 0))
        tables = {"a": Table(6, 1, embedding_init=rows, placement=placement)}
        collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        packed = jembed.sharding.shard_batch(collection.pack({"a": np.arange(4)}), mesh)
        assert_equal(collection(packed)["a"], rows[:4])
        with pytest.raises(ValueError, match="Call pack first"):
            collection.pack(jembed.sharding.shard_batch({"a": Bags.from_lists([[1], [2]])}, mesh))
        late = collection.pack(jembed.sharding.shard_batch({"a": np.arange(4)}, mesh))
        assert_equal(collection(late)["a"], rows[:4])


@pytest.mark.standard_promotion
def test_a_module_that_is_bridged_to_linen_trains_its_params():
    tables = {"a": Table(20, 8), "b": Table(5, 8)}
    for module, ids, sparse in (
        (nnx.bridge.to_linen(jembed.Embed, 20, 8), np.array([3]), optim.sgd(1)),
        (
            nnx.bridge.to_linen(jembed.EmbeddingCollection, tables),
            {"a": np.array([3]), "b": np.array([3])},
            {"a": optim.sgd(1), "b": optim.frozen()},
        ),
    ):
        (params,) = (variables := module.init(jax.random.key(0), ids)).values()
        assert list(variables) == ["params"]

        def look_up(params, module=module, ids=ids):
            return sum(jax.tree.leaves(module.apply({"params": params}, ids)))

        optimizer = jembed.TreeOptimizer(optax.sgd(0), sparse=sparse)
        grads = jembed.grad(lambda params, look_up=look_up: look_up(params).sum())(params)
        trained, _ = optimizer.apply(params, optimizer.init(params), grads)
        np.testing.assert_allclose(look_up(trained), look_up(params) - 1, atol=1e-6)

    offloaded = nnx.bridge.to_linen(jembed.Embed, 20, 8, placement=jembed.Placement(memory="dram"))
    with pytest.raises(TypeError, match="inside a Linen module"):
        offloaded.init(jax.random.key(0), np.array([3]))


def test_linen_tabulates_a_model_that_takes_bags():
    bags, collection = (
        Bags.from_lists([[4], [5, 6]]),
        jembed.linen.EmbeddingCollection({"a": Table(20, 8)}),
    )
    for module, inputs in (
        (jembed.linen.EmbeddingBag(20, 8), bags),
        (collection, {"a": bags}),
        (collection, collection.pack({"a": bags})),
    ):
        assert "Total Parameters: 160" in nn.tabulate(module, jax.random.key(0))(inputs)


def test_a_moving_average_must_leave_an_offloaded_table_out():
    table = jembed.Embed(20, 8, placement=jembed.Placement(memory="dram"), rngs=nnx.Rngs(0))
    model = nnx.Sequential(table, nnx.Linear(8, 1, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match=r"only=nnx.Not\(jembed.TableParam\)"):
        nnx.EMA(model, 0.5).update(model)
    average = nnx.EMA(model, 0.5, only=nnx.Not(jembed.TableParam))
    model.layers[1].bias[...] += 4
    average.update(model)
    averaged = average.apply_to(model)
    (slots,) = jembed.prefetch([Keys([3])], averaged, train=False)
    np.testing.assert_allclose(averaged(slots), model(slots) - 2, 1e-5)
