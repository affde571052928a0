"""A batch of bags tells the same about itself after `pack`, `prefetch` and `shard_batch`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pytest
from flax import nnx

import jembed
from jembed import Bags, Keys, Placement, SplitKeys, Table
from jembed.sharding import RowWise, shard_batch

from meshes import make_mesh, needs_8_devices
from support import assert_close, assert_equal, normal

LISTS = [[3, 1, 4], [], [1], [5, 0, 2, 6, 5], [3, 5]]
TIMES = [[10 * id_ + bag for id_ in ids] for bag, ids in enumerate(LISTS)]
FLAT, FLAT_TIMES = np.concatenate(LISTS).astype(int), np.concatenate(TIMES).astype(int)
LENGTHS = [len(ids) for ids in LISTS]
ROWS = normal(7, 3)


def padded(lists, filler):
    return np.array([ids + [filler] * (5 - len(ids)) for ids in lists])


def by_bag(batch, array):
    """The entries of each bag, found only by what the batch tells."""
    mask, bags, positions = map(np.asarray, (batch.mask, batch.segment_ids, batch.positions))
    assert mask.shape == bags.shape == positions.shape == (batch.capacity,)
    assert (bags[~mask] == batch.num_bags).all() and not positions[~mask].any()
    lists = [np.asarray(array)[bags == bag].tolist() for bag in range(batch.num_bags)]
    assert [positions[bags == b].tolist() for b in range(batch.num_bags)] == [
        list(range(length)) for length in np.asarray(batch.lengths)
    ]
    return lists


@pytest.mark.parametrize("cls", [Bags, Keys])
def test_every_constructor_keeps_a_payload_beside_its_ids(cls):
    with_null = pa.array([[None, *ids] for ids in LISTS])
    made = [
        cls(FLAT, np.cumsum([0, *LENGTHS]), payload={"time": FLAT_TIMES}),
        cls.from_lists(LISTS, capacity=16, payload={"time": TIMES}),
        cls.from_lengths(FLAT, LENGTHS, payload={"time": FLAT_TIMES}).round_capacity(),
        cls.from_padded(padded(LISTS, -1), payload={"time": padded(TIMES, 99)}),
        cls.from_arrow(with_null, payload={"time": pa.array([[None, *own] for own in TIMES])}),
    ]
    for batch in made:
        assert by_bag(batch, batch.payload["time"]) == TIMES
        assert batch == made[0] == pickle.loads(pickle.dumps(batch))
        assert batch != cls.from_lists(LISTS)
        assert batch != cls.from_lists(LISTS, payload={"time": LISTS})
        assert "payload={'time'" in repr(batch)


def test_strings_and_torch_and_split_keys_take_a_payload():
    keys = Keys.from_strings([["a", None], ["b"]], payload={"at": np.eye(3, dtype=np.float32)})
    assert_equal(SplitKeys.from_keys(keys).payload["at"], np.eye(3)[[0, 2]])
    assert Bags.from_torch([4, 7], [0], None, 3, payload={"t": [5, 6]}).payload["t"][1] == 6
    features = Keys.from_keyed_jagged(["a", "b"], [2**63 + 1, 7, 1], [2, 0, 0, 1], None, {"b": 4})
    assert features == {"a": Keys([1 - 2**63, 7], [0, 2, 2]), "b": Keys([1], [0, 0, 1])}
    assert features["b"].capacity == 4


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([5, 1_700_000_000_000], ValueError, r"'time'\]\[1\] is 1,700,000,000,000, .* int32"),
        ([0.5, 1_700_000_001.0], ValueError, "does not fit in float32"),
        ([0.5, 1e300], ValueError, "does not fit in float32"),
        (np.array([1, 2], "M8[s]"), TypeError, "whole seconds"),
        (np.array([1, 2], "m8[s]"), TypeError, "whole seconds"),
        (["a", "b"], TypeError, "must hold numbers"),
        ([1, 2, 3], ValueError, "one entry for each id"),
    ],
)
@pytest.mark.parametrize("cls", [Bags, Keys])
def test_a_payload_that_would_change_is_refused(cls, values, error, message):
    with pytest.raises(error, match=message):
        cls([1, 2], [0, 2], payload={"time": values})


def test_a_wide_payload_is_kept_with_x64(x64):
    bags = Bags([1], [0, 1], payload={"time": [1_700_000_000_001]})
    assert jax.jit(lambda bags: bags.payload["time"])(bags) == 1_700_000_000_001


def test_bags_from_a_bad_traced_offset_on_are_empty():
    places = jax.jit(lambda bags: (bags.segment_ids, bags.positions))
    found = places(Bags(np.zeros(5, int), [0, 2, 9, 4]))
    assert_equal(np.stack(found), [[0, 0, 3, 3, 3], [0, 1, 0, 0, 0]])


@needs_8_devices
@pytest.mark.parametrize(
    ("memory", "steps"),
    [
        (None, "pack"),
        (None, "round"),
        (None, "auto"),
        (None, "pack explicit payload"),
        (None, "round auto balance"),
        ("dram", ""),
        ("dram", "pack explicit payload balance"),
    ],
)
@pytest.mark.large
def test_learned_weights_train_alike_after_each_step_of_a_pipeline(memory, steps):
    is_sharded = "auto" in steps or "explicit" in steps
    mesh = make_mesh(4, explicit="explicit" in steps) if is_sharded else None
    placement = Placement(mesh, memory=memory, sharding=RowWise("x") if mesh else None)
    tables = {
        "item": Table(7, 3, embedding_init=ROWS, placement=placement),
        "other": Table(7, 3, embedding_init=ROWS, placement=placement if memory is None else None),
    }
    features = {"first": "other", "history": "item", "sequence": "item", "last": "other"}
    model = jembed.EmbeddingCollection(
        tables, features, feature_modes={"sequence": None}, rngs=nnx.Rngs(0)
    )
    optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=jembed.optim.sgd(1))
    payload = {"time": TIMES} if "payload" in steps else None
    given = {
        "first": Bags.from_lists(LISTS[::-1], capacity=13),
        "history": Keys.from_lists(LISTS, capacity=16, payload=payload),
        "sequence": Keys.from_lists(LISTS, payload={"time": TIMES}),
        "last": np.arange(10).reshape(5, 2) % 7,
    }
    batch = next(fed := jembed.prefetch([given], model, optimizer))
    if "pack" in steps or "round" in steps:
        batch = model.pack(batch, round_capacity="round" in steps)
    number = np.arange(1.0, 6, dtype=np.float32)
    if mesh:
        balance = "history" if "balance" in steps else None
        batch, number = shard_batch((batch, number), mesh, balance=balance)
    order = np.argsort(np.where(np.asarray(number) == 0, 9, number), kind="stable")[:5]

    def loss_fn(model, weights, batch):
        history = batch["history"]
        own = jembed.index_select(weights, history.positions)
        rows = model(batch | {"history": history.with_weights(own)})
        told = history.num_bags, history.capacity, history.positions, history.segment_ids
        return (rows["history"] ** 2).sum(), (rows, told)

    @nnx.jit
    def step(model, optimizer, weights, batch):
        (grads, by_weights), aux = jembed.grad(loss_fn, (0, 1), has_aux=True)(model, weights, batch)
        optimizer.update(model, grads)
        return by_weights, aux

    def dense(table, weights):
        return jnp.stack([weights[: len(ids)] @ table[np.array(ids, int)] for ids in LISTS])

    weights = normal(5, seed=1)
    with jax.set_mesh(mesh):
        by_weights, (rows, told) = step(model, optimizer, weights, batch)
        history, sequence = batch["history"], batch["sequence"]
        times, _ = jembed.pad_sequences(sequence.payload["time"], sequence, 5)
    expected = jax.grad(lambda *both: (dense(*both) ** 2).sum(), (0, 1))(ROWS, weights)
    assert_close(by_weights.to_dense(), expected[1])
    assert_close(np.asarray(rows["history"])[order], dense(ROWS, weights))
    assert_close(np.asarray(rows["first"])[order], [ROWS[ids].sum(0) for ids in LISTS[::-1]])
    assert_close(np.asarray(rows["last"])[order], ROWS[given["last"]].sum(1))
    assert_equal(np.asarray(times)[order], padded(TIMES, 0))
    assert told[0] == history.num_bags == len(number) and told[1] == history.capacity
    assert_equal(np.stack(told[2:]), [history.positions, history.segment_ids])
    assert_equal(np.asarray(history.lengths)[order], LENGTHS)
    found = by_bag(sequence, np.asarray(rows["sequence"])[:, 0])
    assert [found[bag] for bag in order] == [ROWS[ids, 0].tolist() for ids in LISTS]
    if payload:
        assert [by_bag(history, history.payload["time"])[bag] for bag in order] == TIMES
    fed.close()
    assert_close(model.tables["item"].read(np.arange(7)), ROWS - expected[0])


def test_a_packed_batch_gives_back_what_it_was_given():
    tables = {"a": Table(9, 2, padding_id=3), "b": Table(7, 2), "c": Table(7, 2, mode=None)}
    model = jembed.EmbeddingCollection(tables, {"d": "a"}, rngs=nnx.Rngs(0))
    given = {
        "d": Bags.from_lists(LISTS, TIMES, capacity=12),
        "a": padded(LISTS, 3).reshape(5, 1, 5),
        "b": Bags.from_lists(LISTS[::-1], capacity=20),
        "c": np.arange(5),
    }
    packed = model.pack(given)
    for batch in (dict(packed), jax.jit(dict)(packed), dict(packed | {"d": given["d"]})):
        assert batch["d"] == given["d"] and batch["b"] == given["b"]
        assert (batch["d"].capacity, batch["b"].capacity) == (12, 20)
        assert_equal(batch["a"], given["a"])
        assert_equal(batch["c"], given["c"])
    with pytest.raises(KeyError, match="no feature 'e'"):
        packed["e"]


def test_a_frozen_virtual_table_takes_learned_weights_and_packed_keys():
    tables = {"a": Table(None, 3, placement=Placement(memory="dram"))}
    model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
    model.tables["a"].write(np.arange(7), ROWS)
    served = jembed.for_serving(model)
    packed = served.pack({"a": Keys.from_lists(LISTS, payload={"time": TIMES})})

    @jax.jit
    def by_time(served, batch):
        return served(batch | {"a": batch["a"].with_weights(batch["a"].payload["time"])})["a"]

    expected = [np.array(own) @ ROWS[ids] for ids, own in zip(LISTS, TIMES, strict=True)]
    assert_close(by_time(served, packed), expected)


def test_an_array_of_keys_has_no_bags():
    for ask in (lambda keys: keys.positions, lambda keys: keys.with_weights([1.0])):
        with pytest.raises(ValueError, match="no offsets"):
            ask(Keys([1]))
    with pytest.raises(TypeError, match="must be Bags"):
        jembed.pad_sequences(np.ones(2), np.arange(2), 2)
    with pytest.raises(ValueError, match="does not fit in int32"):
        jembed.pad_sequences(np.array([2**40]), Bags([0], [0, 1]), 2)
