"""A life in which one call to the disk or the server fails, against the same life without that.

After the failure, the table is closed, the operation is repeated, or a checkpoint is restored.
With `--lives` of 24 or more, every call of each operation gets its turn. An odd `--draw-seed`
starts with a table that has `num_embeddings`, and an even one with a virtual table.
"""

import collections
import contextlib
import itertools
import random
import shutil
import uuid

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from faults import Faults
from flax import nnx
from offload_support import server  # noqa: F401

import jembed
from jembed import Keys
from jembed.offload import offloaded_tables
from jembed.offload.stores import _redis_store, _ssd_files

from support import normal

pytestmark = [pytest.mark.host_only, pytest.mark.filterwarnings("ignore::jembed.RecoveryWarning")]
KEYS, WIDTH, MAX_KEYS = np.arange(40), 4, 20
TX, RULE = optax.sgd(0.1), jembed.optim.adagrad(0.25)
SEQUELS = "close", "retry", "rollback"


class Life:
    def __init__(self, folder, backend, url, seed, is_virtual):
        self.folder, self.seed, self.is_virtual = folder / uuid.uuid4().hex, seed, is_virtual
        self.base, self.delta = folder / "steps/0/default", folder / "delta"
        where = {
            "ssd": {"path": self.folder},
            "dram_ssd": {"path": self.folder, "dram_bytes": 900},
            "ps": {"url": url, "prefix": self.folder.name},
        }
        limits = {"max_keys": MAX_KEYS, "admit_after": 2} if is_virtual else {}
        self.memory = jembed.Offload(backend, cache_rows=6, **where[backend], **limits)
        self.open()

    def open(self):
        size, placement = (
            None if self.is_virtual else KEYS.size,
            jembed.Placement(memory=self.memory),
        )
        self.table = jembed.Embed(size, WIDTH, placement=placement, rngs=nnx.Rngs(0))
        self.model = nnx.Dict(table=self.table, bias=nnx.Param(jnp.zeros(2)))
        self.optimizer = jembed.Optimizer(self.model, TX, sparse=RULE)

    def batches(self, stage, count):
        rng = np.random.default_rng([self.seed, stage])
        return [Keys(np.append(k := rng.choice(KEYS, 5), k[:3])) for _ in range(count)]

    def train(self, batches):
        for slots in batches:
            loss = lambda model, slots=slots: (model.table(slots) ** 2).sum()
            self.optimizer.update(self.model, jembed.grad(loss)(self.model))

    def feed(self, stage, count):
        return jembed.prefetch(self.batches(stage, count), self.model, self.optimizer)

    def records(self):
        """By key, all that the table has: the row, its state and its counts."""
        (table,) = offloaded_tables(self.model, self.optimizer).values()
        block = table.read_block(KEYS)
        fields = block.rows, *block.state.values(), block.counts, block.last_seen
        known = np.flatnonzero(block.has_row | (block.counts > 0))
        assert self.table.num_keys == np.count_nonzero(block.has_row)
        return {int(key): tuple(field[key].tobytes() for field in fields) for key in known}

    def publish(self):
        """The saves that all the lives of one seed share."""
        self.train(self.feed(0, 7))
        with ocp.CheckpointManager(self.base.parents[1]) as manager:
            jembed.orbax.resume(manager, self.model, self.optimizer)
        saved = self.records()
        self.change_some(1)
        jembed.save_delta(self.delta, self.model, since=self.base)
        return saved

    def change_some(self, stage):
        self.train(self.feed(stage, 2))
        if self.is_virtual:
            self.table.delete(KEYS[stage::9])

    def begin(self, operation):
        """Returns the records at the last flush. Others wait in the cache and in memory."""
        self.restore()
        if operation != "apply_delta":
            self.change_some(2)
            self.table.flush()
        flushed = self.records()
        if operation != "apply_delta":
            self.train(self.feed(3, 2))
        self.fed, self.present = self.feed(4, 4), KEYS[self.table.contains(KEYS)]
        if self.memory.url is not None:  # A server may keep more than was flushed.
            self.table.flush()
            return self.records()
        return flushed

    def end(self):
        self.table.close(flush=False)
        shutil.rmtree(self.folder, ignore_errors=True)

    # The operations

    def restore(self):
        jembed.restore(self.base, self.model, self.optimizer)

    def restore_rows(self):
        jembed.restore(self.base, self.model)

    def apply_delta(self):
        jembed.apply_delta(self.delta, self.model)

    def save_delta(self):
        jembed.save_delta(self.folder / "delta", self.model, since=self.base)

    def evict(self):
        self.table.evict(unseen_for=4)

    def write_and_evict(self):
        self.table.write(KEYS[::3], normal(KEYS[::3].size, WIDTH))

    def train_and_evict(self):
        self.train(self.fed)

    def compact(self):
        for _ in range(3):
            self.table.write(self.present[::2], normal(self.present[::2].size, WIDTH))
        self.table.flush()

    def published(self):
        served = jembed.for_serving(nnx.clone(self.model))
        jembed.restore(self.base, served)
        jembed.apply_delta(self.folder / "delta", served)
        return np.asarray(served.table.read(KEYS)).tobytes()


REPLACING = "restore", "restore_rows", "apply_delta"
EVICTING = "evict", "write_and_evict", "train_and_evict"
OPERATIONS = *REPLACING, *EVICTING, "save_delta", "compact"
BACKENDS = "ssd", "dram_ssd", "ps"
BY_DEFAULT = ("ssd", "restore"), ("ssd", "compact"), ("dram_ssd", "evict"), ("ps", "apply_delta")
Sound = collections.namedtuple("Sound", "saved flushed before after later num_calls")


def live_soundly(new_life, operation, folder):
    life = new_life()
    saved = life.publish()
    life.end()
    life = new_life()
    flushed, before = life.begin(operation), life.records()
    with (faults := Faults(folder)).injected():
        getattr(life, operation)()
    after = life.records()
    life.train(life.feed(5, 2))
    sound = Sound(saved, flushed, before, after, life.records(), faults.count)
    life.end()
    return sound


def live(life, operation, faults, sequel, sound):
    """Returns whether the fault came to light."""
    life.begin(operation)
    assert life.records() == sound.before
    try:
        with faults.injected():
            getattr(life, operation)()
    except (OSError, jembed.CheckpointError):
        has_failed = True
    else:
        has_failed, sequel = False, None
    if sequel == "rollback":
        life.restore()
        expected = sound.saved
    elif sequel == "close":
        expected = close_and_reopen(life, operation, sound)
    else:
        if sequel == "retry":
            getattr(life, operation)()
        assert life.records() == sound.after
        if operation == "save_delta":
            assert life.published() == np.asarray(life.table.read(KEYS)).tobytes()
        life.train(life.feed(5, 2))
        expected = sound.later
    assert life.records() == expected
    life.table.close()
    life.open()
    assert life.records() == expected
    return has_failed


def close_and_reopen(life, operation, sound):
    is_whole = False
    with contextlib.suppress(jembed.StoreError):
        is_whole = life.table.stats() is not None
    left = life.records() if is_whole else None
    life.table.close()
    life.open()
    found = life.records()
    if not is_whole:
        assert operation in REPLACING and found in (sound.flushed, sound.after)
    elif operation in (*REPLACING, "save_delta"):
        assert found == left and found in (sound.before, sound.after)
    else:
        assert found == left
        if operation == "train_and_evict":  # It is at a step in between.
            assert found.keys() >= {k for k, v in sound.before.items() if sound.after.get(k) == v}
            return found
        assert all(found.get(k) in (sound.before.get(k), sound.after.get(k)) for k in KEYS)
        getattr(life, operation)()
        return sound.after
    return found


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failure_at_any_call_loses_nothing(
    request, tmp_path, monkeypatch, server, record_property, backend, operation
):
    num_lives, draw_seed = map(request.config.getoption, ("lives", "draw_seed"))
    share = num_lives // (len(OPERATIONS) * len(BACKENDS))
    if not (share or (backend, operation) in BY_DEFAULT or request.config.getoption("large")):
        pytest.skip("needs --large, or more --lives")
    monkeypatch.setattr(_ssd_files, "_SMALLEST_SEGMENT_BYTES", 400)
    monkeypatch.setattr(_redis_store, "_NUM_HASHES", 4)  # A scan makes a call for each.
    rng, counts = random.Random(f"{draw_seed} {backend} {operation}"), collections.Counter()
    for seed in itertools.count(1000 * draw_seed):
        folder, is_virtual = (
            tmp_path / str(seed),
            operation in EVICTING or (seed + draw_seed) % 2 == 0,
        )
        new_life = lambda: Life(folder, backend, server.url, seed, is_virtual)  # noqa: B023
        sound = live_soundly(new_life, operation, folder)
        assert operation == "save_delta" or sound.after != sound.before
        calls = range(sound.num_calls)
        for number, at in enumerate(calls if share else rng.sample(calls, min(len(calls), 2))):
            sequel = SEQUELS[(number + seed) % len(SEQUELS)]
            options = {"is_lasting": rng.random() < 0.7, "share_done": rng.choice([0, 0.5, 1])}
            try:
                counts["failed"] += live(
                    life := new_life(), operation, Faults(folder, at, **options), sequel, sound
                )
            except BaseException as error:
                error.add_note(f"seed {seed}, call {at} of {len(calls)}, {options}, then {sequel}")
                raise
            life.end()
            counts["lives"] += 1
        server.command("FLUSHALL")
        if counts["lives"] >= share and counts["failed"]:
            break
    record_property("counts", dict(counts))
