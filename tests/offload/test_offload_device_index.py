"""A cache whose keys the device finds trains as one whose keys the host finds."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jembed
from jembed import Keys, Offload, Placement
from jembed.offload import _batches
from jembed.offload.cache._device_index import DeviceIndex

from support import assert_equal

KEYS = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 300)
KEYS[:3] = 0, -1, 2**32


def make(index, **options):
    memory = Offload("dram", cache_rows=64, index=index, **options)
    model = jembed.EmbeddingBag(
        None, 4, padding_id=int(KEYS[3]), placement=Placement(memory=memory), rngs=nnx.Rngs(0)
    )
    return model, jembed.Optimizer(model, optax.sgd(0.1), sparse=jembed.optim.adagrad(0.1))


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer, batch):
    loss = lambda model: sum((model(each) ** 2).sum() for each in batch)
    value, grads = jembed.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


@pytest.mark.parametrize(("depth", "options"), [(0, {}), (2, {"admit_after": 2, "max_keys": 90})])
def test_it_trains_to_the_same_bits_through_evictions_and_deletions(depth, options):
    rng = np.random.default_rng(0)
    draw = lambda *shape: KEYS[rng.zipf(1.2, shape) % KEYS.size]
    batches = [
        [Keys(draw(3, 4)), Keys.from_lengths(draw(16), rng.multinomial(13, [0.25] * 4))]
        for _ in range(60)
    ]
    results = []
    for index in ("host", "device"):
        (model, optimizer), losses = make(index, **options), []
        for part in (batches[:30], batches[30:]):
            fed = jembed.prefetch(part, model, optimizer, depth=depth)
            losses += [step(model, optimizer, batch) for batch in fed]
            model.delete(KEYS[:10:2])
        results.append((np.array(losses), model.read(KEYS), model.contains(KEYS)))
    jax.tree.map(assert_equal, *results)


def test_the_host_looks_up_only_the_misses(monkeypatch):
    looked_up, distinct = [], _batches.distinct
    spy = lambda keys: looked_up.append(sorted(keys)) or distinct(keys)
    monkeypatch.setattr(_batches, "distinct", spy)
    model, optimizer = make("device")
    # After the first round, each batch evicts as many keys as it brings.
    batches = [[Keys(KEYS[None, [4, 5, 4, *range(at, at + 9)]])] for at in range(10, 280, 9)]
    for batch in jembed.prefetch(batches, model, optimizer, depth=0):
        step(model, optimizer, batch)
    assert looked_up[1:] == [sorted(batch[0].keys[0, 3:]) for batch in batches[1:]]


def test_the_index_keeps_finding_nearly_all_as_slots_change_hands():
    rng, size = np.random.default_rng(0), 4096
    index, keys = DeviceIndex(size, jax.devices()[0]), np.arange(size) << 20
    slots, none = np.arange(size), np.full(size, -1)
    index.remember(keys, slots, none)
    for turn in range(1, 40):
        taken = rng.choice(size, 1000, replace=False)
        keys[taken] += turn
        index.remember(keys[taken], taken, none[:1000])
    groups = index.probe(keys.copy(), np.ones(size, bool))
    hits, (named, positions, _) = int(groups.sizes[0]), np.asarray(groups.members)
    assert hits > 0.998 * size
    np.testing.assert_array_equal(named[:hits], positions[:hits])


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="'host', 'device'"):
        Offload("dram", index="gpu")
    with pytest.raises(ValueError, match="one device"):
        Placement(memory=Offload("dram", index="device"), sharding=jembed.sharding.RowWise("x"))
