"""Sizes by feature, and balance."""

import jax
import numpy as np
import pytest
from flax import nnx

import jembed
from jembed import Bags
from jembed.sharding import shard_batch

from meshes import make_mesh, needs_8_devices
from support import assert_equal

pytestmark = needs_8_devices


def request(rng, users, candidates):
    def bags(count):
        return Bags.from_lists([rng.integers(9, size=rng.integers(4)) for _ in range(count)])

    return {"age": np.ones(users), "history": bags(users), "tags": bags(candidates)}


@pytest.mark.parametrize("packs", [False, True])
def test_each_feature_has_its_own_size_and_capacity(packs):
    model = jembed.EmbeddingCollection(
        {"history": jembed.Table(9, 2), "tags": jembed.Table(9, 2)}, rngs=nnx.Rngs(0)
    )
    rng, structures = np.random.default_rng(0), set()
    for users, candidates in ((3, 21), (8, 5), (0, 0)):
        ids = request(rng, users, candidates)
        age = ids.pop("age")
        batch = shard_batch(
            {"user": {"age": age}, "ids": model.pack(ids) if packs else ids},
            make_mesh(4),
            batch_size={"ids.tags": 24, ...: 8},
            capacity={"history": 6, "tags": 18},
        )
        assert_equal(batch["user"]["age"], np.arange(8) < users)
        for name, size, capacity in (("history", 8, 24), ("tags", 24, 72)):
            bags = batch["ids"][name]
            assert (bags.num_bags, bags.capacity) == (size, capacity)
            assert_equal(np.asarray(bags.lengths)[: ids[name].num_bags], ids[name].lengths)
            assert_equal(np.ravel(bags.ids)[bags.mask], ids[name].ids)
        leaves, structure = jax.tree.flatten(batch)
        structures.add((structure, *map(jax.typeof, leaves)))
    assert len(structures) == 1


def test_balance_evens_out_the_ids_and_keeps_each_example_whole():
    lengths = np.sort(np.random.default_rng(0).lognormal(3, 1, 29).astype(int))
    numbers = np.arange(1, 30)
    history = Bags.from_lengths(ids := np.repeat(numbers, lengths), lengths, payload={"twin": ids})
    local = {"history": history, "next": Bags.from_lists(numbers[:, None]), "is": numbers * 1.0}
    loads = []
    for balance in (None, "history"):
        batch = shard_batch(local, make_mesh(4), balance=balance)
        history, owner = batch["history"], np.asarray(batch["is"])
        assert sorted(owner) == [0, 0, 0, *numbers]
        for bags, values in (
            (history, history.payload["twin"]),
            (batch["next"], batch["next"].ids),
        ):
            assert_equal(np.ravel(values)[bags.mask], owner[bags.segment_ids[bags.mask]])
        assert_equal(np.asarray(history.lengths), np.append(0, lengths)[owner.astype(int)])
        loads.append(history.mask.reshape(4, -1).sum(axis=1))
    assert loads[0].max() > 1.5 * loads[0].mean() and loads[1].max() < 1.02 * loads[1].mean()


BAGS = Bags.from_lists([[1, 2, 3], [4], [], [5, 6]])


@pytest.mark.parametrize(
    ("more", "options", "error", "message"),
    [
        ({"time": np.arange(6)}, {}, ValueError, r"\['time'\] has 6 entries.* payload"),
        ({"time": np.arange(6)}, {"batch_size": 8}, ValueError, "payload"),
        ({"item": np.arange(8)}, {"balance": "a"}, ValueError, r"\['item'\] has 8"),
        ({"b": {"a": BAGS}}, {"balance": "a"}, ValueError, "names both"),
        ({"x": np.arange(4)}, {"balance": "x"}, KeyError, "can name are: 'a'"),
        ({}, {"batch_size": {"b": 4}}, KeyError, "batch_size names 'b'"),
        ({}, {"capacity": {"a": 3}}, ValueError, r"capacity is 3, .*\['a'\] has 4 ids"),
        ({}, {"batch_size": {"a": 3}}, ValueError, r"has 4 examples of batch\['a'\]"),
    ],
)
def test_what_would_be_misaligned_or_lost_is_refused(more, options, error, message):
    with pytest.raises(error, match=message):
        shard_batch({"a": BAGS, **more}, make_mesh(2), **options)


def test_a_batch_of_its_own_may_be_as_long_as_the_ids():
    batch = shard_batch({"a": BAGS, "item": np.arange(6)}, make_mesh(2), batch_size={"item": 6})
    assert_equal(batch["item"], np.arange(6))
